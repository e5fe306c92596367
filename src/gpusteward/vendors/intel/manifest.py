"""What shared code knows about Intel."""

from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.policy import PolicySpec
from gpusteward.api.vendor_settings import INTEL_REGISTER_ANNOTATION, IntelNodeSettings
from gpusteward.vendors.intel.snapshot import SNAPSHOT_RULES
from gpusteward.vendors.manifest import VendorManifest


def _apply_policy(desired: DesiredConfig, policy: PolicySpec) -> DesiredConfig:
    allocation = desired.allocation | {"intel": policy.intel.allocation_policy}
    return replace(desired, allocation=allocation, sriov_report=policy.intel.sriov_report)


def _spec_fields(policy: PolicySpec) -> dict[str, IntelNodeSettings]:
    return {
        "extras": IntelNodeSettings(
            *(getattr(policy.intel, name) for name in IntelNodeSettings.__struct_fields__)
        )
    }


MANIFEST = VendorManifest(
    name="intel",
    title="Intel",
    driver="gpusteward.vendors.intel.driver:Intel",
    resource_domains=("gpu.intel.com",),
    hardware_labels=(r"gpu\.intel\.com/.+", r"intel\.feature\.node\.kubernetes\.io/gpu"),
    node_annotations=(INTEL_REGISTER_ANNOTATION,),
    converter="gpusteward.vendors.intel.convert:IntelConverter",
    vm_resources={
        r"gpu\.intel\.com/pf": "an Intel GPU that is passed through",
        r"gpu\.intel\.com/vf": "an Intel virtual function",
    },
    snapshot=SNAPSHOT_RULES,
    apply_policy=_apply_policy,
    spec_fields=_spec_fields,
    setting_descriptions={
        "extras": "the settings under intel",
        "purpose.sriov_report": "intel.sriovReport",
    },
    nfd_pci_pattern="0380_8086",  # only with the class: most machines have some device of Intel's
)
