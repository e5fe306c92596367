"""Works out an image reference from the policy, the environment and a default. No I/O."""

import re
from collections.abc import Mapping

from gpusteward.api.operand import Overrides
from gpusteward.vendors.common.pod_templates import DefaultImage, OperandError

# The grammar of OCI distribution references. A path's first part may be a host instead.
_HOST = r"([A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?|\[[0-9A-Fa-f:]+\])(:[0-9]+)?"
_PART = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"
_TAG = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
_REFERENCE = re.compile(rf"({_HOST}/)?{_PART}(/{_PART})*(:{_TAG})?(@({_DIGEST}))?")


def resolve(
    settings: Overrides, default: DefaultImage, registry: str, environ: Mapping[str, str]
) -> str:
    """Return an operand's image reference. Raises OperandError if the settings give none.

    `registry` replaces the host of every image, unless the policy names the image's own place.
    """
    repository = settings.repository.rstrip("/")
    has_own_repository = repository not in ("", default.repository)
    if settings.version:
        if "/" in settings.image and not repository:  # a whole name that lacks only its version
            return validated(_join("", settings.image, settings.version))
        repository, image = repository or default.repository, settings.image or default.image
        if not image or not (repository or default.version):
            raise OperandError(f"version is set, but {'repository' if image else 'image'} is not")
        reference = _join(repository, image, settings.version)
        return validated(reference if has_own_repository else with_registry(reference, registry))
    if settings.image and not repository:
        return validated(settings.image)
    if has_own_repository or settings.image not in ("", default.image):
        raise OperandError("repository is set, but version is not")
    if reference := environ.get(default.variable, ""):
        return validated(with_registry(reference, registry), f" (from {default.variable})")
    if not default.version:
        lacking = "version" if default.repository else "repository and version"
        raise OperandError(
            f"no image: set {lacking}, a whole reference in image, "
            f"or {default.variable} in the controller's environment"
        )
    return validated(
        with_registry(_join(default.repository, default.image, default.version), registry)
    )


def as_default(variable: str, reference: str) -> DefaultImage:
    """Split a reference into its parts, so that the policy can replace one of them."""
    name, at, digest = reference.partition("@")
    repository, _, last = name.rpartition("/")
    image, _, tag = last.partition(":")
    version = f"{tag}{at}{digest}".removeprefix("@") or ("latest" if reference else "")
    return DefaultImage(variable, repository, image, version)


def with_registry(reference: str, registry: str) -> str:
    """Put `registry` in place of the reference's host, keeping its path."""
    registry = registry.rstrip("/")
    if not registry or reference.startswith(f"{registry}/"):
        return reference
    first, slash, rest = reference.partition("/")
    has_host = slash and (first == "localhost" or "." in first or ":" in first)
    return f"{registry}/{rest if has_host else reference}"


def validated(reference: str, origin: str = "") -> str:
    """Return the reference, or raise OperandError if it is malformed."""
    if not _REFERENCE.fullmatch(reference):
        raise OperandError(f"{reference!r}{origin} is not a valid image reference")
    return reference


def _join(repository: str, image: str, version: str) -> str:
    name = f"{repository}/{image}" if repository else image
    return name + ("@" if version.startswith(("sha256:", "sha512:")) else ":") + version
