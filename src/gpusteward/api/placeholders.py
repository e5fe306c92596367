"""Stand-ins for what a schema lists of every vendor, and how they are filled in.

The vendors' manifests import the models, so a model cannot list the vendors. Its descriptions,
patterns and CEL rules have these placeholders instead, and `schema.structural` replaces them.
"""

from dataclasses import dataclass
from typing import Any

from gpusteward.api.resources import resource_pattern

VENDOR_ENUM = "<vendor enum>"  # as the only item of an `enum`
VENDOR_NAMES = "<vendor names>"  # a, b or c
RESOURCE_DOMAINS = "<resource domains>"  # a, b or c
RESOURCE_PATTERN = "<resource pattern>"
BUILT_IN_OPERANDS = "<built-in operands>"  # a, b, c
# These three become lists in CEL.
BUILT_IN_OPERANDS_CEL = "<list of built-in operands>"
BUILT_IN_DRIVERS_CEL = "<list of built-in drivers>"
STATE_LABELS_CEL = "<list of state labels>"


@dataclass(frozen=True, kw_only=True)
class VendorLists:
    """The values of the placeholders. `vendors/names.py` gathers them from the manifests."""

    vendors: tuple[str, ...]
    resource_domains: tuple[str, ...]
    state_labels: frozenset[str]
    built_in_operands: tuple[str, ...]
    built_in_drivers: tuple[str, ...]

    def fill(self, schema: Any) -> Any:
        """Return a copy of a schema in which every placeholder is replaced."""
        texts = {
            VENDOR_NAMES: _either(self.vendors),
            RESOURCE_DOMAINS: _either(self.resource_domains),
            RESOURCE_PATTERN: resource_pattern(self.resource_domains),
            BUILT_IN_OPERANDS: ", ".join(self.built_in_operands),
            BUILT_IN_OPERANDS_CEL: str(list(self.built_in_operands)),
            BUILT_IN_DRIVERS_CEL: str(list(self.built_in_drivers)),
            STATE_LABELS_CEL: str(sorted(self.state_labels)),
        }

        def filled(value: Any) -> Any:
            if value == [VENDOR_ENUM]:
                return sorted(self.vendors)
            if isinstance(value, dict):
                return {key: filled(item) for key, item in value.items()}
            if isinstance(value, list):
                return [filled(item) for item in value]
            if isinstance(value, str):
                for placeholder, text in texts.items():
                    value = value.replace(placeholder, text)
            return value

        return filled(schema)


def _either(words: tuple[str, ...]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"
