"""Which of the vendors' configs in a command's files are meant. No I/O."""

from collections.abc import Mapping, Sequence

from gpusteward.cli.inputs import InputFiles
from gpusteward.config import formats
from gpusteward.config.errors import ConfigError
from gpusteward.config.formats import Format, Source, Sources
from gpusteward.controller.vendor_configs import unknown


def offered(file: InputFiles) -> list[tuple[Format, Source]]:
    """Return every vendor's file, bare or in a ConfigMap."""
    wrapped = [
        (format, formats.read(format, f"ConfigMap {name}", each.data))
        for name, each in file.config_maps.items()
        if (format := formats.format_of_data(each.data))
    ]
    return [*file.bare.items(), *wrapped]


def labels_for(names: Sequence[str], file: InputFiles) -> dict[str, str]:
    """Return the labels that would ask for these configs. Raises ConfigError."""
    labels: dict[str, str] = {}
    sources = offered(file) if names else []
    for name in names:
        if not sources:
            raise ConfigError("--config needs a vendor's file, given with -f; or use --label")
        having = {format for format, source in sources if source.find(name) is not None}
        kinds = having or {format for format, _ in sources}  # it may be a built-in name
        if len(kinds) > 1 and not having:
            valid = [each for _, source in sources for each in source.configs]
            raise ConfigError(unknown("--config", name, "config in these files", valid))
        if len(kinds) > 1:
            ways = " or ".join(sorted(f"--label {each.label}={name}" for each in kinds))
            raise ConfigError(f"several files have a config {name}; use {ways}")
        if labels.setdefault(label := kinds.pop().label, name) != name:
            raise ConfigError(f"--config {labels[label]} and {name} are both for {label}")
    return labels


def sources_for(labels: Mapping[str, str | None], file: InputFiles) -> Sources:
    """Return the file that each of these labels chooses from. Raises ConfigError."""
    found: dict[Format, Source] = {}
    for format, source in offered(file):
        if labels.get(format.label) and found.setdefault(format, source) is not source:
            raise ConfigError(
                f"{found[format].title} and {source.title} are both for {format.label}; give one"
            )
    return found
