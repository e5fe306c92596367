"""The documents that the user has given, sorted by what they are."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpusteward.config.errors import ConfigError
from gpusteward.config.formats import ConfigFormat
from gpusteward.convert.fields import Field


class Object(NamedTuple):
    """A Kubernetes object other than a ConfigMap."""

    kind: str
    name: str
    document: dict[str, Any]

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}"


class ConfigMap(NamedTuple):
    """A ConfigMap, or a vendor's config file that could be in one."""

    name: str  # empty for a file
    title: str
    data: Mapping[str, str]
    format: ConfigFormat | None


@dataclass
class Inputs:
    """What there is to convert, and which of it the converters have read."""

    objects: list[Object] = field(default_factory=list)
    # By vendor, and then by file in the order given.
    helm_values: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    config_maps: list[ConfigMap] = field(default_factory=list)
    documents_read: list[Field] = field(default_factory=list)
    objects_read: list[Object] = field(default_factory=list)

    def of_kind(self, kind: str) -> list[Object]:
        """Return the objects of a kind, in the order given."""
        return [obj for obj in self.objects if obj.kind == kind]

    def default_first(self, kind: str) -> list[Object]:
        """Return the objects of a kind, led by the one for the nodes that no other selects."""

        def rank(obj: Object) -> tuple[bool, ...]:
            spec = obj.document.get("spec")
            spec = spec if isinstance(spec, dict) else {}
            return not spec.get("default"), obj.name != "default", bool(spec.get("nodeSelector"))

        return sorted(self.of_kind(kind), key=rank)

    def read_object(self, obj: Object) -> contextlib.AbstractContextManager[Field]:
        """Like `read`, without what only names the object or what the server has written."""
        self.objects_read.append(obj)
        skipped = ("apiVersion", "kind", "metadata", "status")
        settings = {key: value for key, value in obj.document.items() if key not in skipped}
        return self.read(obj.title, settings)

    @contextlib.contextmanager
    def read(self, title: str, document: Any) -> Iterator[Field]:
        """Yield a document's root. It gets a part in the report, and errors get its title."""
        self.documents_read.append(root := Field(title, document))
        try:
            yield root
        except ConfigError as error:
            raise ConfigError(f"{title}: {error}") from None
