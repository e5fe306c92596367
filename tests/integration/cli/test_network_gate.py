import subprocess

import pytest

from tests.support import PROGRAM, gpusteward


def with_card(root, vendor):
    (card := root / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (card / "vendor").write_text(f"{vendor}\n")
    return f"--root={root}"


@pytest.mark.parametrize(
    ("place", "sign"),
    [("host", "sys/module/mlx5_core"), ("container", "run/mellanox/drivers/.driver-ready")],
)
def test_it_waits_for_the_networks_driver(tmp_path, place, sign):
    command = [PROGRAM, "gate", f"--network={place}", with_card(tmp_path, "0x15b3")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        said = process.stdout.readline()
        (tmp_path / sign).mkdir(parents=True)
        assert (process.stdout.read(), process.wait()) == ("the network's driver is ready\n", 0)
    assert sign in said


def test_a_node_without_such_a_card_does_not_wait(tmp_path):
    assert (
        "no Mellanox" in gpusteward("gate", "--network=host", with_card(tmp_path, "0x8086")).stdout
    )
