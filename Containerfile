# The one image of the controller and the agent. docs/tasks/install.md says what a base needs.
ARG BASE=docker.io/library/python:3.12-slim-trixie

FROM ${BASE} AS build
# For a package mirror, or a folder of wheels.
ARG PIP_OPTIONS=""
WORKDIR /build
COPY requirements/build.txt requirements/runtime.txt ./
RUN for name in build runtime; do \
        python3 -m venv --without-pip "/opt/$name" \
        && python3 -m pip --python "/opt/$name/bin/python" install ${PIP_OPTIONS} \
            --no-cache-dir --no-compile --no-deps --only-binary=:all: \
            --require-hashes --requirement "$name.txt" \
        || exit; \
    done
COPY pyproject.toml README.md LICENSE ./
COPY src/gpusteward src/gpusteward
# The lab is not here, so its entry point must go; pip has made the scripts by then. A pod's root
# is read-only, so the byte code is written now, in a form that does not depend on file times.
RUN /opt/build/bin/python -m hatchling build --target wheel \
    && python3 -m pip --python /opt/runtime/bin/python install \
        --no-cache-dir --no-compile --no-deps --no-index dist/*.whl \
    && rm /opt/runtime/lib/python*/site-packages/gpusteward-*.dist-info/entry_points.txt \
    && python3 -m compileall -q --invalidation-mode=unchecked-hash /opt/runtime/lib

FROM ${BASE}
LABEL org.opencontainers.image.title="gpusteward" \
      org.opencontainers.image.description="One Kubernetes operator for NVIDIA, AMD and Intel GPUs" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/runtime /opt/runtime
ENV PATH=/opt/runtime/bin:${PATH}
# Fails on a base that lacks a library. It also compiles the standard modules that are used, which
# the default base ships as source alone, and which every GPU probe would otherwise compile anew.
RUN gpusteward --version \
    && python -c "import gpusteward.agent.main, gpusteward.controller.main, gpusteward.host.child"
# The agent's pod asks for root itself.
USER 65532:65532
ENTRYPOINT ["gpusteward"]
