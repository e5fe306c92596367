"""What a vendor implements so that `gpusteward convert` can read its operator's settings."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from gpusteward.api.profile import Rule
from gpusteward.config.formats import ConfigFormat, Source
from gpusteward.convert.draft import Draft
from gpusteward.convert.inputs import Inputs
from gpusteward.convert.report import CARRIED, Outcome, Report, unneeded, unsupported


class InexpressibleError(Exception):
    """No GPUProfile does what a config does. The message continues "a profile ..."."""


class ConfigConverter(ABC):
    """Makes a GPUProfile of each config in one of the vendor's formats.

    `kept` means that the policy names the ConfigMap, through which all of it goes on working.
    """

    format: ConfigFormat
    noun: str  # as in "a MIG config"
    profile_prefix: str
    config_map_name: str  # for a ConfigMap that is made of a bare file
    built_in_config_map: str = ""  # the vendor's own, whose configs need no ConfigMap here

    @abstractmethod
    def rules(self, config: Any) -> Sequence[Rule]:
        """Return the profile's rules for one config. Raises InexpressibleError."""

    def omitted_fields(self, config: Any, *, kept: bool) -> Iterable[tuple[str, Outcome]]:
        """Return the fields of one config that its profile lacks, with their outcomes."""
        return ()

    def convert(self, draft: Draft, source: Source, *, kept: bool, profiles: bool) -> Report:
        """Add a profile for each config, unless the ConfigMap is kept and `profiles` is off."""
        report: Report = {}
        for name, config in source.configs.items():
            outcome = CARRIED
            try:
                if profiles or not kept:
                    draft.add_profile(f"{self.profile_prefix}-{name}", self.rules(config))
            except InexpressibleError as error:
                outcome = self.inexpressible(str(error), kept=kept)
            report.setdefault(outcome, []).append(name)
            for path, outcome in self.omitted_fields(config, kept=kept):
                report.setdefault(outcome, []).append(f"{name}: {path}")
        return report

    def inexpressible(self, reason: str, *, kept: bool) -> Outcome:
        """Return the outcome of something that works only through the ConfigMap."""
        if kept:
            return unneeded(f"it works through {self.format.label}, as a profile {reason}")
        return unsupported(f"a profile {reason}; it works in a ConfigMap in {self.format.setting}")


class Converter(ABC):
    """Reads the settings of one vendor's operator. Only `read` is required."""

    accepts: str  # names the documents that it reads, in messages
    config_converters: Sequence[ConfigConverter] = ()
    # The node labels by which its objects only say "wherever there is a GPU of ours".
    gpu_node_labels: tuple[str, ...] = ()
    operand_todo: ClassVar[Mapping[str, str]] = {}  # by operand: what to do if it is enabled
    version_hint: str = ""  # where the user finds the version that one of its operands lacks

    @abstractmethod
    def read(self, draft: Draft, inputs: Inputs) -> None:
        """Put this vendor's inputs into the draft, the most specific first. Raises ConfigError."""

    def is_helm_values(self, document: Any) -> bool:
        """Whether a document holds values of the vendor's chart. May raise ConfigError."""
        return False

    def todo(self, draft: Draft) -> Iterable[str]:
        """Return what else the user has to do, now that every input is in the draft."""
        return ()
