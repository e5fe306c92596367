"""What the driver's lines in the kernel's log mean."""

import pytest

from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.nvidia.driver import Nvidia

ADDRESS = "0000:3b:00.0"
ECC, RESET = "UncorrectableECC", "RecoverableXID"
LINK = "149, NETIR_LINK_EVT Fatal XC0 i0 Link 00"
ACTION = "154, GPU recovery action changed from"


def read(rest):
    return Nvidia().parse_log_line(f"NVRM: Xid (PCI:0000:3b:00): {rest}")


def test_nvidia_has_a_repairer():
    assert Nvidia().repairer is not None


@pytest.mark.parametrize("code", [13, 31, 43, 45, 68, 109])
def test_an_applications_error_is_not_the_gpus(code):
    assert read(f"{code}, pid=7, name=train, Ch 00000008").severity == "application"


CLASSES = {
    "double-bit error": ("48, An uncorrectable double bit error (DBE)", "recoverable", ECC),
    "contained": ("94, Contained: SM (0x1). RST: No, D-RST: No", "passing", "PassingXID"),
    "contained, to drain": ("94, Contained: SM (0x1). RST: No, D-RST: Yes", "recoverable", ECC),
    "uncontained": ("95, Uncontained: LTC TAG (0x2,0x0). RST: Yes, D-RST: No", "recoverable", ECC),
    "a remap, for NVML to judge": ("63, Row Remapper: New row", "passing", "PassingXID"),
    "firmware timeout": ("119, Timeout after 6s of waiting for RPC", "recoverable", RESET),
    "fatal link": ("149, NETIR_LINK_EVT Fatal XC0 i0 Link 00 (0x025001c6)", "recoverable", RESET),
    "a link taken down by software": (f"{LINK} (0x026001c6 0x0)", "passing", "PassingXID"),
    "by the host, newer encoding": (f"{LINK} (0x02800011 0x0)", "passing", "PassingXID"),
    "another event with those bits": (f"{LINK} (0x02600246 0x0)", "recoverable", RESET),
    "fatal PCIe timeout": ("167, PCIE_FATAL_TIMEOUT", "recoverable", RESET),
    "dead link to the CPU": ("173, C2C link failure", "recoverable", RESET),
    "firmware timeout, from memory": ("175, Timeout after 6s of waiting", "recoverable", RESET),
    "a process is ended": ("174, pid=7, name=train, Ch 8", "application", "ApplicationXID"),
    "off the bus": ("79, GPU has fallen off the bus.", "fatal", "OffBus"),
    "no power": ("54, Auxiliary power", "fatal", "FatalXID"),
    "asks for a reset": (f"{ACTION} 0x0 (None) to 0x4 (Drain and Reset)", "recoverable", RESET),
    "asks for a reboot": (
        f"{ACTION} 0x0 (None) to 0x2 (Node Reboot Required)",
        "fatal",
        "FatalXID",
    ),
    "asks no more": (f"{ACTION} 0x1 (GPU Reset Required) to 0x0 (None)", "passing", "PassingXID"),
    "unknown: proves, and evicts nobody": ("999, news", "passing", "PassingXID"),
}


@pytest.mark.parametrize(("rest", "severity", "reason"), CLASSES.values(), ids=list(CLASSES))
def test_codes_are_classed_by_what_they_need(rest, severity, reason):
    event = read(rest)
    assert (event.address, event.severity, event.reason) == (ADDRESS, severity, reason)
    assert event.message.startswith(f"XID {rest.partition(',')[0]} (")


FORMATS = {
    "(0000:3b:00): 31, Ch 00000003": "",
    "(PCI:0000:3B:00): 31, Ch 00000003": "",
    "(PCI:0000:3b:00): 31, pid=7194, Ch 00000003": " in process 7194",
    "(PCI:0000:3b:00): 31, pid=7194, name=pt main, Ch 3, intr 0": " in process 7194 (pt main)",
    "(PCI:0000:3b:00): 31, pid='<unknown>', name=<unknown>, Ch 3": "",
    "(PCI:0000:3b:00 GPU-I:05 GPU-CI:00): 31, pid=8, name=a, Ch 3": (
        " on MIG GPU instance 5 in process 8 (a)"
    ),
}


@pytest.mark.parametrize(("rest", "where"), FORMATS.items())
def test_every_format_gives_the_gpu_and_the_process(rest, where):
    message = f"XID 31 (GPU memory page fault){where}"
    expected = HealthEvent(ADDRESS, "application", "ApplicationXID", message)
    assert Nvidia().parse_log_line(f"NVRM: Xid {rest}") == expected


@pytest.mark.parametrize(
    "line",
    [
        "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.",
        "NVRM: GPU at 0000:3b:00.0 has fallen off the bus.",
        "NVRM: The NVIDIA GPU 0000:3b:00.0\nNVRM: (PCI ID: 10de:2684) installed in this system has"
        "\nNVRM: fallen off the bus and is not responding to commands.",
    ],
)
def test_falling_off_the_bus_is_fatal_without_a_code_too(line):
    event = Nvidia().parse_log_line(line)
    assert (event.address, event.severity, event.reason) == (ADDRESS, "fatal", "OffBus")


@pytest.mark.parametrize(
    "line",
    [
        "NVRM: Xid (PCI:0000:3b:00): 106, SMBPBI test",
        "NVRM: Xid (PCI:0000:3b:00): 145, RLW_CTRL Nonfatal XC0 i0 Link 00 (0x00000003)",
        "NVRM: GPU at PCI:0000:3b:00: GPU-5d1e0c2a",
        "NVRM: Xid (PCI:0000:3b",
        "nvidia-nvswitch0: SXid (PCI:0000:3b:00.0): 12028, Non-fatal",
        'audit: name="NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus."',
    ],
)
def test_other_lines_are_no_events(line):
    assert Nvidia().parse_log_line(line) is None
