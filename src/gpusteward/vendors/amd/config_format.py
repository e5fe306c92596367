"""The format of AMD's device config manager: its labels, and what a profile asks of a node."""

from msgspec.structs import replace

from gpusteward.api.desired_config import PartitionRequest
from gpusteward.api.meta import clip
from gpusteward.api.vendor_settings import PARTITION_CONFIG_LABEL
from gpusteward.config.formats import ConfigChoice, ConfigFormat, StateLabel
from gpusteward.vendors.amd import configs
from gpusteward.vendors.amd.partition_events import PartitionEvents

PARTITION_STATE_LABEL = "dcm.amd.com/gpu-config-profile-state"

_PLAIN_NAMES = ("spx-nps1", "dpx-nps1", "cpx-nps4", "<compute>-<memory>")


def _partition_request(choice: ConfigChoice) -> PartitionRequest:
    """Return the chosen profile, or its problem with the reason that AMD's event gives for it."""
    if not choice.name:
        return PartitionRequest()
    source = choice.source
    defaults = {} if source else configs.DEFAULTS
    profile = choice.find() or defaults.get(choice.name.lower()) or configs.plain(choice.name)
    if isinstance(profile, configs.Profile):
        services = source.services if source else ()
        return PartitionRequest(choice.name, choice.labelled, "", *profile, services)
    if profile is None:
        profile, reason = choice.not_found([*defaults, *_PLAIN_NAMES]), "NonExistentProfile"
    elif source and source.problem:
        reason = "ConfigMapNotPresent" if source.missing else "InvalidJSONInConfigMap"
    else:
        reason = "InvalidProfileInfo"
    return PartitionRequest(choice.name, choice.labelled, clip(profile.message), reason=reason)


PARTITIONS = ConfigFormat(
    vendor="amd",
    kind="partition",
    field="partitions",
    label=PARTITION_CONFIG_LABEL,
    state_label=StateLabel(
        PARTITION_STATE_LABEL,
        spelling={"pending": "", "failed": "failure"},
        events=PartitionEvents,
    ),
    setting="amd.partitionConfig",
    chosen=lambda policy: policy.amd.partition_config,
    usual_config_map=configs.DEFAULT_CONFIG_MAP,
    key=configs.KEY,
    sections=(configs.SECTION, configs.SERVICES),
    versioned=False,
    parse=lambda text, _: configs.load(text),
    apply=lambda desired, choice: (replace(desired, partitions=_partition_request(choice)), ()),
)
