"""How a configuration is refused."""

from dataclasses import dataclass


class ConfigError(ValueError):
    """A configuration cannot be used. The message says where, and what would be valid."""


@dataclass(frozen=True)
class InvalidConfig:
    """Stands in for one config that cannot be used, among others that can."""

    message: str
