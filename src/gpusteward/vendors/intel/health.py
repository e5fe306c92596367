"""What i915 and xe write to the kernel's log. The first row that fits counts."""

from gpusteward.vendors.common.log_patterns import APPLICATION_FAULT, LogPattern
from gpusteward.vendors.reasons import DRIVER_RESET, START_FAILED, WEDGED

COMPLAINTS = (
    # The host's missing firmware causes these as well. The probe tells whether the GPU is wedged.
    LogPattern(
        r"(\w+) firmware (\S+): fetch failed",
        "passing",
        START_FAILED,
        "{0} cannot load its {1} firmware from {2}",
    ),
    LogPattern(r"Failed to initialize GPU", "passing", START_FAILED, "{0} could not start it"),
    LogPattern(
        r"declared device \S+ as wedged|device wedged, needs recovery",
        "recoverable",
        WEDGED,
        "{0} has declared it wedged",
    ),
    # Before Linux 6.15, i915 wedges a device after these without saying so.
    LogPattern(
        r"Failed to reset chip|Failed to initialise HW following reset|GPU reset not supported"
        r"|timed out, cancelling all in-flight rendering|GT\d+: reset failed",
        "recoverable",
        WEDGED,
        "{0} has failed to reset it",
    ),
    # i915 logs only the beginning, and makes a probe wait for the end.
    LogPattern(
        r"Resetting chip for|GT\d+: reset done", "passing", DRIVER_RESET, "{0} has reset it"
    ),
    LogPattern(
        r"(?:GPU HANG: ecode [\w:]+|Timedout job: )(?:.*?( in .+? \[[1-9]\d*\]))?",
        "application",
        APPLICATION_FAULT,
        "a job hung{1}",
    ),
    LogPattern(
        r"(?:Resetting (?=\w+\d for )|Engine reset: engine_class=)(\w+)",
        "application",
        APPLICATION_FAULT,
        "{0} has reset engine {1} to end a process's job",
    ),
)
