"""Why the rest of NVIDIA's fields have no place in a policy."""

from gpusteward.convert.draft import Draft
from gpusteward.convert.report import Sheet, unneeded, unsupported

_AGENT = unneeded("the agent does this work, and has its own image and resources")
_IN_THE_AGENT = ("devicePlugin", "gfd", "migManager", "vfioManager", "sandboxDevicePlugin")
_ALWAYS_ON = unsupported("the agent always offers and labels GPUs; a profile can exclude some")
_IDLE_VARIABLES = (
    *("PASS_DEVICE_SPECS", "FAIL_ON_INIT_ERROR", "DEVICE_LIST_STRATEGY", "DEVICE_ID_STRATEGY"),
    *("NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "WITH_WORKLOAD"),
    *("GFD_SLEEP_INTERVAL", "GFD_FAIL_ON_INIT_ERROR", "DISABLE_DEV_CHAR_SYMLINK_CREATION"),
)
_FIXED_POD = unsupported("a built-in operand's pod has no such setting")
_NO_DRA = unsupported(
    "NVIDIA's DRA driver is not run; allocation: dra serves claims, under other classes"
)
_OWN_OPERAND = "add it as an operand of your own"
_FEATURES = {
    "gds": f"GPUDirect Storage's driver is not built in; {_OWN_OPERAND}",
    "gdrcopy": f"GDRCopy's driver is not built in; {_OWN_OPERAND}",
}

_OF_A_DRIVER = (
    ("manager driverManager", unneeded("the agent unloads the old driver itself")),
    ("*Probe", unneeded("the agent judges the driver, and its pod has half an hour to start")),
    ("useOpenKernelModules", unneeded("kernelModuleType says it")),
    ("virtualTopology*", unsupported("no topology file is mounted for a vGPU guest")),
    ("useNvidiaDriverCRD nvidiaDriverCRD default", unneeded("the policy names the one driver")),
    ("upgradePolicy", unneeded("only the pods that hold GPUs are evicted, as `disruption` says")),
    ("hostNetwork podSecurityContext", _FIXED_POD),
)
_REST = (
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
    (" ".join(_IN_THE_AGENT), _AGENT),
    ("dcgmExporter.service*", unneeded("the chart's monitoring.serviceMonitor scrapes it")),
    (
        "dcgmExporter.enablePod* dcgmExporter.podLabel* dcgmExporter.hpcJobMapping",
        unsupported("the exporter gets no API token and no job files"),
    ),
    ("clusterPolicy", unneeded("the GPUPolicy takes its place")),
    ("gpuCluster", _NO_DRA),
    ("extraObjects", unsupported("apply them yourself")),
)


def explain(draft: Draft, spec: Sheet) -> None:
    for name, reason in _FEATURES.items():
        spec.feature(name, "enabled", unsupported(reason))
    spec.feature("dcgm", "enabled", unsupported(f"the exporter embeds DCGM; {_OWN_OPERAND}"))
    for name in ("devicePlugin", "gfd"):
        if not spec.flag(f"{name}.enabled", default=True):
            spec.settle(_ALWAYS_ON, f"{name}.enabled")
    if not spec.flag("migManager.enabled", default=True):
        reason = "the agent follows nvidia.com/mig.config wherever it is set; remove stale ones"
        spec.settle(unsupported(reason), "migManager.enabled")
    for name in _IN_THE_AGENT:
        spec.settle(unsupported("the agent takes none of that program's flags"), f"{name}.args")
        spec.settle(_AGENT, f"{name}.hostNetwork")
    for name in (*_IN_THE_AGENT, "validator.plugin", "validator.driver"):
        _variables(draft, spec.at(f"{name}.env"))

    kata = spec.flag("sandboxWorkloads.enabled") and spec["sandboxWorkloads.mode"] == "kata"
    no_kata = unsupported("Kata and confidential containers are not served")
    if kata:
        spec.settle(no_kata, "sandboxWorkloads.mode")
    spec.settle(
        no_kata if kata else unneeded("they run only in Kata's mode"),
        *("kataManager", "ccManager", "kataSandboxDevicePlugin"),
    )
    dra = spec.flag("gpuCluster.deployCR")
    spec.settle(_NO_DRA if dra else unneeded("gpuCluster is off"), "draDriver")
    usual = str(spec["toolkit.installDir"]).rstrip("/") == "/usr/local/nvidia"
    where = "the toolkit is always installed in /usr/local/nvidia"
    spec.settle(unneeded(where) if usual else unsupported(where), "toolkit.installDir")
    for name in ("driver", "vgpuManager"):
        spec.at(name).explain(_OF_A_DRIVER)
    spec.explain(_REST)


def explain_driver(spec: Sheet) -> None:
    for name, reason in _FEATURES.items():
        spec.feature(name, "enabled", unsupported(reason))
    spec.at("nodeSelector").under("nvidia.com/gpu.present").settle(unneeded("the agent finds GPUs"))
    hint = (
        "the driver runs wherever the host has none; gpusteward.io/deploy.NAME=false keeps it off"
    )
    spec.settle(unsupported(hint), "nodeSelector", "nodeAffinity")
    spec.explain(_OF_A_DRIVER)


def _variables(draft: Draft, env: Sheet) -> None:
    listed = env.value if isinstance(env.value, list) else []
    given = {str(each.get("name")): each.get("value") for each in listed if isinstance(each, dict)}
    if given.get("MIG_STRATEGY") == draft.get("nvidia.migStrategy"):
        given.pop("MIG_STRATEGY", None)
    shown = ("index", "volume-mounts")  # in what a container sees
    if others := [k for k, v in given.items() if k not in _IDLE_VARIABLES or v in shown]:
        hint = "; healing.reboot allows reboots" * ("WITH_REBOOT" in others)
        env.settle(unsupported(f"the agent does not read {', '.join(others)}{hint}"))
