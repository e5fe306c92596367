"""Marks the fields of NVIDIA's settings that `convert` leaves out, each with its reason."""

from gpusteward.convert.draft import Draft
from gpusteward.convert.fields import Field
from gpusteward.convert.report import unneeded, unsupported

_AGENT = unneeded("the agent does this work, and has its own image and resources")
_REPLACED_BY_AGENT = ("devicePlugin", "gfd", "migManager", "vfioManager", "sandboxDevicePlugin")
_ALWAYS_ON = unsupported("the agent always offers and labels GPUs; a profile can exclude some")
_HARMLESS_VARIABLES = (
    *("PASS_DEVICE_SPECS", "FAIL_ON_INIT_ERROR", "DEVICE_LIST_STRATEGY", "DEVICE_ID_STRATEGY"),
    *("NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "WITH_WORKLOAD"),
    *("GFD_SLEEP_INTERVAL", "GFD_FAIL_ON_INIT_ERROR", "DISABLE_DEV_CHAR_SYMLINK_CREATION"),
)
_FIXED_POD = unsupported("a built-in operand's pod has no such setting")
_NO_DRA = unsupported(
    "NVIDIA's DRA driver is not run; allocation: dra serves claims, under other classes"
)
_OWN_OPERAND = "add it as an operand of your own"
_UNSUPPORTED_FEATURES = {
    "gds": f"GPUDirect Storage's driver is not built in; {_OWN_OPERAND}",
    "gdrcopy": f"GDRCopy's driver is not built in; {_OWN_OPERAND}",
}

_OMITTED_DRIVER_FIELDS = (
    ("manager driverManager", unneeded("the agent unloads the old driver itself")),
    ("*Probe", unneeded("the agent judges the driver, and its pod has half an hour to start")),
    ("useOpenKernelModules", unneeded("kernelModuleType says it")),
    ("virtualTopology*", unsupported("no topology file is mounted for a vGPU guest")),
    ("useNvidiaDriverCRD nvidiaDriverCRD default", unneeded("the policy names the one driver")),
    ("upgradePolicy", unneeded("only the pods that hold GPUs are evicted, as `disruption` says")),
    ("hostNetwork podSecurityContext", _FIXED_POD),
)
_OMITTED_FIELDS = (
    ("*.hostNetwork *.hostPID *.podSecurityContext", _FIXED_POD),
    (
        "platform.openshift operator.use_ocp_*",
        unsupported("OpenShift's driver toolkit is not used"),
    ),
    ("operator.runtimeClass", unneeded("its RuntimeClass keeps working; the chart can create one")),
    ("operator", unneeded("it is for NVIDIA's controller; the chart has `controller`")),
    ("nfd node-feature-discovery", unneeded("the agent finds GPUs itself")),
    ("psa psp", unneeded("label gpusteward's namespace for Pod Security instead")),
    ("cdi.nriPluginEnabled", unneeded("the runtime is never reconfigured")),
    ("cdi", unneeded("nvidia.injection takes CDI wherever the runtime reads it")),
    ("validator nodeStatusExporter", unneeded("the agent proves GPUs, and serves metrics of it")),
    ("sandboxWorkloads.enabled", unneeded("a node's mode label is always followed")),
    ("sandboxWorkloads.mode", unneeded("VMs are served as KubeVirt expects")),
    ("devicePlugin.mps", unneeded("the MPS operand has a folder of its own")),
    ("migManager.gpuClientsConfig", unneeded("a process that holds a GPU is named and awaited")),
    (" ".join(_REPLACED_BY_AGENT), _AGENT),
    ("dcgmExporter.service*", unneeded("the chart's monitoring.serviceMonitor scrapes it")),
    (
        "dcgmExporter.enablePod* dcgmExporter.podLabel* dcgmExporter.hpcJobMapping",
        unsupported("the exporter gets no API token and no job files"),
    ),
    ("clusterPolicy", unneeded("the GPUPolicy takes its place")),
    ("gpuCluster", _NO_DRA),
    ("extraObjects", unsupported("apply them yourself")),
)


def mark_cluster_policy(draft: Draft, spec: Field) -> None:
    """Mark what has not been carried of a ClusterPolicy's spec, or of the chart's values."""
    for name, reason in _UNSUPPORTED_FEATURES.items():
        spec.mark_feature(name, "enabled", unsupported(reason))
    spec.mark_feature("dcgm", "enabled", unsupported(f"the exporter embeds DCGM; {_OWN_OPERAND}"))
    for name in ("devicePlugin", "gfd"):
        if not spec.flag(f"{name}.enabled", default=True):
            spec.mark(_ALWAYS_ON, f"{name}.enabled")
    if not spec.flag("migManager.enabled", default=True):
        reason = "the agent follows nvidia.com/mig.config wherever it is set; remove stale ones"
        spec.mark(unsupported(reason), "migManager.enabled")
    for name in _REPLACED_BY_AGENT:
        spec.mark(unsupported("the agent takes none of that program's flags"), f"{name}.args")
        spec.mark(_AGENT, f"{name}.hostNetwork")
    for name in (*_REPLACED_BY_AGENT, "validator.plugin", "validator.driver"):
        _mark_env(draft, spec.at(f"{name}.env"))

    kata = spec.flag("sandboxWorkloads.enabled") and spec["sandboxWorkloads.mode"] == "kata"
    no_kata = unsupported("Kata and confidential containers are not served")
    if kata:
        spec.mark(no_kata, "sandboxWorkloads.mode")
    spec.mark(
        no_kata if kata else unneeded("they run only in Kata's mode"),
        *("kataManager", "ccManager", "kataSandboxDevicePlugin"),
    )
    dra = spec.flag("gpuCluster.deployCR")
    spec.mark(_NO_DRA if dra else unneeded("gpuCluster is off"), "draDriver")
    is_default_dir = str(spec["toolkit.installDir"]).rstrip("/") == "/usr/local/nvidia"
    reason = "the toolkit is always installed in /usr/local/nvidia"
    spec.mark(unneeded(reason) if is_default_dir else unsupported(reason), "toolkit.installDir")
    for name in ("driver", "vgpuManager"):
        spec.at(name).mark_by_pattern(_OMITTED_DRIVER_FIELDS)
    spec.mark_by_pattern(_OMITTED_FIELDS)


def mark_driver(spec: Field) -> None:
    """Mark what has not been carried of an NVIDIADriver's spec."""
    for name, reason in _UNSUPPORTED_FEATURES.items():
        spec.mark_feature(name, "enabled", unsupported(reason))
    spec.at("nodeSelector").child("nvidia.com/gpu.present").mark(unneeded("the agent finds GPUs"))
    hint = (
        "the driver runs wherever the host has none; gpusteward.io/deploy.NAME=false keeps it off"
    )
    spec.mark(unsupported(hint), "nodeSelector", "nodeAffinity")
    spec.mark_by_pattern(_OMITTED_DRIVER_FIELDS)


def _mark_env(draft: Draft, env: Field) -> None:
    """Mark the env of a program that the agent replaces as unsupported, if any of it matters."""
    items = env.value if isinstance(env.value, list) else []
    variables = {
        str(item.get("name")): item.get("value") for item in items if isinstance(item, dict)
    }
    if variables.get("MIG_STRATEGY") == draft.get("nvidia.migStrategy"):
        variables.pop("MIG_STRATEGY", None)
    visible_values = ("index", "volume-mounts")  # these change what a container sees
    lost = [
        name
        for name, value in variables.items()
        if name not in _HARMLESS_VARIABLES or value in visible_values
    ]
    if lost:
        hint = "; healing.reboot allows reboots" if "WITH_REBOOT" in lost else ""
        env.mark(unsupported(f"the agent does not read {', '.join(lost)}{hint}"))
