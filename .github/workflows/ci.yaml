name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  # The lab's pinned packages are Debian's, and the runners know only Ubuntu's mirror.
  GPUSTEWARD_DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        with:
          persist-credentials: false
      # With it, apt can check the successor of a pinned package that the mirror has dropped.
      - run: sudo apt-get update && sudo apt-get install --yes debian-archive-keyring
      # The lab's full nodes need root.
      - run: sudo --preserve-env=CI,GPUSTEWARD_DEBIAN_MIRROR .ci/run

  # Nightly, before a tag is published, and on request.
  release-tests:
    if: github.ref_type == 'tag' || github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        with:
          persist-credentials: false
          fetch-depth: 0 # The upgrade test installs the last release from the history.
      - run: sudo apt-get update && sudo apt-get install --yes debian-archive-keyring
      - run: sudo --preserve-env=CI,GPUSTEWARD_DEBIAN_MIRROR make test-release

  publish:
    if: github.ref_type == 'tag'
    needs: [check, release-tests]
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    env:
      TOKEN: ${{ secrets.GITHUB_TOKEN }}
      # GitHub's own, unless the repository has a variable that names another.
      REGISTRY: ${{ vars.REGISTRY || 'ghcr.io' }}
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
        with:
          persist-credentials: false
      - name: Sign in
        run: |
          buildah login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$TOKEN"
          helm registry login --username "$GITHUB_ACTOR" --password-stdin "$REGISTRY" <<<"$TOKEN"
      - run: scripts/publish "$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}" "${GITHUB_REF_NAME#v}"
