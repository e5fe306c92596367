"""How NVIDIA's modules, device nodes and links are put right, and its GPUs reset."""

import re
import stat

import pytest

from gpusteward.api.layouts import Mig
from gpusteward.api.steps import Step
from gpusteward.host import modules
from gpusteward.host.base import HostError, RebootNeededError
from gpusteward.host.devices import node_numbers
from gpusteward.vendors.nvidia import userspace
from gpusteward_lab.hardware.userspace import nvidia_driver

ROOT = "/run/nvidia/driver"
STATE = "/run/nvidia/nvidia-driver.state"
PARAMS = "/proc/driver/nvidia/params"
CONTAINER = "rtx-4090,driver=container"


@pytest.fixture
def rig(rig):
    def started(hardware):
        node = rig(hardware)
        if node.machine.spec.driver_container:
            node.machine.start_driver("compute")
        return node

    return started


async def mend(node):
    await node.vendor.repairer.mend_nodes(node.context, node.functions())


async def reset(node):
    await node.vendor.repairer.reset(node.context, await node.gpu())


async def partition(node, devices):
    step = Step(
        "Partition", "", "nvidia", (node.function().address,), True, mig=Mig(devices=devices)
    )
    await node.vendor.partitioner.partition(node.context, step)


def mode_of(node, path):
    return stat.S_IMODE(node.host.lstat(path).mode)


def chmod(node, path, mode):
    node.host.make_node(path, node_numbers(node.host, path), mode)


def persistent(node):
    return [nvidia_driver.persistent(node.machine.boot, gpu) for gpu in node.machine.gpus]


@pytest.mark.parametrize("hardware", ["rtx-4090", CONTAINER])
@pytest.mark.parametrize("fault", ["uvm-missing", "uvm-stale", "node-closed", "module-unloaded"])
async def test_a_breakage_is_mended_without_nvml_and_only_once(rig, hardware, fault):
    node = rig(hardware)
    node.machine.fault(fault)
    assert not node.machine.usable(0)
    node.host.run = None
    await mend(node)
    assert node.machine.usable(0)
    writes = node.machine.journal
    await mend(node)
    assert node.machine.journal == writes


@pytest.mark.parametrize("name", ["nvidiactl", "nvidia0", "nvidia-modeset", "nvidia-uvm-tools"])
async def test_a_node_that_a_container_lost_is_missed_and_made_in_its_root(rig, name):
    node, path = rig(CONTAINER), f"{ROOT}/dev/{name}"
    before, numbers = await node.discover(), node_numbers(node.host, path)
    node.host.remove_file(path)
    assert (await node.discover()).common_edits.nodes == before.common_edits.nodes
    await mend(node)
    assert [write.data for write in node.machine.journal] == ["{} c {} {}".format(path, *numbers)]


async def test_a_headless_host_gets_no_modeset_node(rig):
    node = rig("a10")
    node.host.remove_file("/dev/nvidia-modeset")
    await mend(node)
    assert node.machine.journal == []


async def test_capability_nodes_get_their_own_modes(rig):
    node = rig("a100,driver=container")
    await partition(node, {"7g.80gb": 1})
    folder = f"{ROOT}/dev/nvidia-caps"
    in_use = [f"nvidia-cap{minor}" for minor in (1, 2, 3, 4)]  # config, monitor, gi0 and its ci0
    before = {name: mode_of(node, f"{folder}/{name}") for name in in_use}
    assert set(before.values()) == {0o400, 0o444}
    for name in node.host.names(folder):
        node.host.remove_file(f"{folder}/{name}")
    await mend(node)
    assert {name: mode_of(node, f"{folder}/{name}") for name in before} == before
    assert [file.mode for file in (await node.gpu()).devices[0].edits.nodes] == [
        0o666,
        0o444,
        0o444,
    ]


async def test_the_modules_mode_and_owner_are_kept(rig):
    node, commands = rig("a10"), []
    node.machine.override(PARAMS, "ModifyDeviceFiles: 1\nDeviceFileGID: 44\nDeviceFileMode: 432\n")
    assert {file.mode for file in (await node.discover()).common_edits.nodes} == {0o660}
    chmod(node, "/dev/nvidiactl", 0o660)
    node.host.remove_file("/dev/nvidia0")

    async def execute(argv, **_):
        commands.append(argv)

    node.host.execute = execute
    await mend(node)
    assert (mode_of(node, "/dev/nvidia0"), mode_of(node, "/dev/nvidiactl")) == (0o660, 0o660)
    assert commands == [["chown", "0:44", "/dev/nvidia0"]]


async def test_nodes_that_the_administrator_makes_are_left_to_them(rig):
    node = rig("a10")
    node.machine.override(PARAMS, "ModifyDeviceFiles: 0\nDeviceFileMode: 438\n")
    chmod(node, "/dev/nvidiactl", 0o600)
    node.host.remove_file("/dev/nvidia0")
    node.machine.fault("uvm-missing")
    with pytest.raises(HostError, match=r"^/dev/nvidia0 is wrong[^;]*$"):
        await mend(node)
    assert (node.host.find("/dev/nvidia0"), mode_of(node, "/dev/nvidiactl")) == (None, 0o600)
    assert node.host.find("/dev/nvidia-uvm")


async def test_a_hosts_driver_that_was_never_loaded_is(rig):
    node = rig("a10")
    await node.vendor.driver_manager.release(node.context, node.function())
    for name in ("nvidia_uvm", "nvidia_drm", "nvidia_modeset", "nvidia"):
        await modules.unload(node.host, name)
    assert not node.machine.usable(0)
    await mend(node)
    assert node.machine.usable(0)


@pytest.mark.parametrize(
    ("path", "text", "refused"),
    [
        ("/etc/modprobe.d/gpu.conf", "# no\nblacklist nvidia-uvm\n", True),
        ("/etc/modprobe.d/gpu.conf", "install nvidia_uvm /bin/false\n", True),
        ("/proc/cmdline", "ro modprobe.blacklist=nouveau,nvidia_uvm quiet\n", True),
        ("/etc/modprobe.d/gpu.conf", "# blacklist nvidia_uvm\nblacklist nvidia_uvm2\n", False),
        ("/etc/modprobe.d/gpu.conf.bak", "blacklist nvidia_uvm\n", False),
    ],
)
async def test_the_hosts_blacklist_holds_for_a_containers_modules(rig, path, text, refused):
    node = rig(CONTAINER)
    node.machine.fault("module-unloaded")
    node.machine.override(path, text)
    if refused:
        with pytest.raises(HostError, match="blacklists it"):
            await mend(node)
    else:
        await mend(node)
    assert ("nvidia_uvm" in node.machine.boot.modules) != refused


@pytest.mark.parametrize("killed", [True, False])
async def test_nothing_is_loaded_for_a_container_that_is_not_running(rig, killed):
    node = rig(CONTAINER)
    node.machine.fault("module-unloaded")
    node.machine.stop_driver(killed=killed)
    with pytest.raises(HostError):
        await mend(node)
    assert node.machine.journal == []


async def test_a_vgpu_driver_needs_no_uvm(rig):
    node = rig("t4,driver=vgpu")
    await mend(node)
    assert node.machine.journal == []


@pytest.mark.parametrize(("hardware", "folder"), [("a10", ".."), (CONTAINER, f"{ROOT}/dev")])
async def test_each_node_gets_its_link_and_is_then_only_read(rig, hardware, folder):
    node = rig(hardware)
    discovery = await node.discover()
    nodes = discovery.common_edits.nodes + discovery.gpus[0].nodes
    links = ["/dev/char/{}:{}".format(*file.numbers) for file in nodes]
    for link in links:
        node.host.make_link(link, "../gone")
    node.host.remove_file(links[0])
    assert len(node.vendor.dev_char_links(node.host, nodes, write=False)) == len(nodes)
    assert node.vendor.dev_char_links(node.host, nodes, write=True) == []
    assert node.host.read_link(links[0]) == f"{folder}/nvidiactl"
    assert [node.host.resolve(link) for link in links] == [file.source for file in nodes]
    node.host.lstat = node.host.make_link = None
    assert node.vendor.dev_char_links(node.host, nodes, write=True) == []


def test_a_recreated_container_shows_although_its_modules_stay(rig):
    node = rig(CONTAINER)
    node.machine.start_driver("compute", digest="abc")
    before, loads = node.poll(), dict(node.machine.boot.modules)
    pid = node.host.read_bytes("/run/nvidia/nvidia-driver.pid")
    assert node.poll() == before
    node.machine.start_driver("compute", digest="abc")
    node.host.put_file("/run/nvidia/nvidia-driver.pid", pid)  # as in a PID namespace
    assert node.machine.boot.modules == loads
    assert node.poll().driver != before.driver


def test_a_host_drivers_fingerprint_is_its_version_and_its_libraries(rig):
    _, version, location, library = rig("a10").poll().driver
    assert (version, location) == ("550.163.01", ("/", userspace.MULTIARCH, "550.163.01", ""))
    assert library.endswith("libcuda.so.550.163.01")


async def test_what_a_poll_gives_to_stored_fingerprints_names_no_class(rig):
    def is_plain(value):
        if type(value) is tuple:
            return all(map(is_plain, value))
        if type(value) is str:
            return not re.search(r"[A-Z]\w+\(", value)
        return value is None or type(value) in (bool, int)

    shared, vgpus = rig("t4,driver=container"), rig("t4,driver=vgpu")
    discovery = await shared.discover()
    daemon = shared.vendor.sharing_daemon
    await daemon.start_daemon(shared.context, discovery.gpus[0], discovery.common_edits, 2)
    await vgpus.vendor.vgpu_manager.set_vgpus(vgpus.context, await vgpus.gpu(), {"T4-8Q": 1})
    for poll in (shared.poll(), vgpus.poll(), rig("a100,mig=3g.40gb").poll()):
        [layout] = poll.layouts.values()
        assert is_plain((poll.driver, layout, poll.hints))


async def test_a_digest_counts_only_with_its_module_and_is_cleared_first(rig):
    node = rig(CONTAINER)
    node.machine.start_driver("compute", version="570.1", digest="abc")
    installed = node.vendor.driver_manager.installation(node.context)
    assert (installed.version, installed.digest, installed.root) == ("570.1", "abc", ROOT)
    node.machine.stop_driver()
    assert node.host.find(STATE)
    assert node.vendor.driver_manager.installation(node.context).digest == ""

    node.machine.start_driver("compute", digest="abc")
    node.machine.fault("held", 0)
    node.machine.stop_driver(killed=True)
    with pytest.raises(HostError, match="cannot unload"):
        await node.vendor.driver_manager.clear(node.context)
    assert not node.host.find(STATE)


async def test_a_reset_leaves_the_other_gpus_work_and_restores_persistence(rig):
    node = rig("a10:2,driver=container")
    node.machine.start_process("trainer", 1)
    node.machine.fault("xid:119", 0)
    await reset(node)
    assert (node.machine.usable(0), persistent(node)) == (True, [True, True])


@pytest.mark.parametrize("on", [True, False])
async def test_with_no_daemon_a_reset_leaves_persistence_mode_as_it_was(rig, on):
    node = rig("a10")
    node.machine.override("/run/nvidia-persistenced/socket", None)  # as in the legacy mode
    await node.host.execute(["nvidia-smi", "-pm", f"{on:d}"], deadline=5)
    await reset(node)
    assert persistent(node) == [on]


async def test_a_gpu_in_use_is_not_reset_and_its_user_is_named(rig):
    node = rig("a10,driver=container")
    pid = node.machine.start_process("trainer", 0)
    with pytest.raises(HostError, match=rf"in use by process {pid} \(trainer\)"):
        await reset(node)
    assert persistent(node) == [True]


async def test_a_reset_that_fails_says_so_and_restores_persistence(rig):
    node = rig("a10,driver=container")
    node.machine.fault("reset-fails", 0)
    with pytest.raises(HostError, match="Unknown Error"):
        await reset(node)
    assert persistent(node) == [True]


@pytest.mark.parametrize(("option", "why"), [(",console=gpu", "console"), ("", "off the PCI bus")])
async def test_what_no_reset_may_reach_needs_a_reboot(rig, option, why):
    node = rig(f"rtx-4090{option}")
    gpu = await node.gpu()
    if not option:
        node.machine.fault("off-bus", 0)
    with pytest.raises(RebootNeededError, match=why):
        await node.vendor.repairer.reset(node.context, gpu)
    assert node.machine.journal == []


@pytest.mark.parametrize("model", ["a100", "h100"])
async def test_mig_instances_come_back_after_a_reset(rig, model):
    node = rig(model)
    await partition(node, {"3g.40gb": 1, "1g.10gb": 2})
    before = await node.gpu()
    node.machine.fault("ecc", 0)
    await reset(node)
    after = await node.gpu()
    assert (after.problem, after.layout) == (None, before.layout)
    assert [part.start for part in after.slices] == [part.start for part in before.slices]


@pytest.mark.parametrize(("model", "kind"), [("t4", "T4-8Q"), ("l40s", "L40S-24Q")])
async def test_vgpus_come_back_after_a_reset(rig, model, kind):
    node = rig(f"{model},driver=vgpu")
    await node.vendor.vgpu_manager.set_vgpus(node.context, await node.gpu(), {kind: 2})
    before = await node.gpu()
    node.machine.fault("ecc", 0)
    await reset(node)
    after = await node.gpu()
    assert (after.problem, after.layout) == (None, before.layout)


async def test_a_mig_mode_that_no_reset_brings_needs_a_reboot(rig):
    node = rig("a100")
    node.machine.fault("mig-reset-ignored", 0)
    for _ in range(2):  # found out, and then remembered
        with pytest.raises(RebootNeededError):
            await partition(node, {"7g.80gb": 1})
