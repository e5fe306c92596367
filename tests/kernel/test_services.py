"""Stopping the host's services, and starting them again."""

import pytest

from gpusteward.host import services
from gpusteward.host.base import HostError
from tests.kernel.systemd import active, install, service, systemctl

AGENT, EXPORTER, IDLE = "gpuagent.service", "exporter.service", "idle.service"
UNITS = {
    AGENT: service(settings="ExecStart=/usr/bin/sleep infinity\nRestart=always\nRestartSec=0"),
    IDLE: service(f"Requires={AGENT}"),
    EXPORTER: service(f"Requires={AGENT}"),
    "bound.service": service(f"BindsTo={EXPORTER}"),
    "part.service": service(f"PartOf={AGENT}"),
    "storage.service": service(),
    "kubelet.service": service("Requires=storage.service"),
}
DEPENDENTS = (EXPORTER, "bound.service", "part.service")


@pytest.fixture
async def host(host):
    if not host.find(f"/run/systemd/system/{AGENT}"):  # The guest keeps them from test to test.
        await install(host, UNITS)
    await systemctl(host, "start", AGENT)
    yield host
    await services.restore(host)
    await systemctl(host, "stop", *UNITS)


async def test_only_the_services_that_ran_are_started_again(host):
    names = ("idle", "absent", "gpuagent")
    await services.stop(host, names)
    assert (await active(host, *UNITS), services.stopped(host)) == (set(), names)
    await services.restore(host)
    assert (await active(host, *UNITS), services.stopped(host)) == ({AGENT}, ())


@pytest.mark.parametrize(
    "names", [["gpuagent"], ["gpuagent", "exporter"], ["exporter", "gpuagent"]]
)
async def test_services_that_systemd_stops_with_a_listed_one_are_started_again(host, names):
    await systemctl(host, "start", *DEPENDENTS)
    await services.stop(host, names)
    assert await active(host, *UNITS) == set()
    await services.stop(host, names)
    await services.restore(host)
    assert await active(host, *UNITS) == {AGENT, *DEPENDENTS}


async def test_a_service_that_the_kubelet_requires_is_not_stopped(host):
    await systemctl(host, "start", "kubelet.service")
    with pytest.raises(HostError, match=r"storage.*kubelet\.service"):
        await services.stop(host, ["storage"])
    assert await active(host, *UNITS) == {AGENT, "storage.service", "kubelet.service"}
    assert services.stopped(host) == ()


async def test_a_unit_that_does_not_exist_is_explained_in_systemds_words(host):
    for verb, words in (("start", "not found"), ("stop", "not loaded")):
        with pytest.raises(HostError, match=rf"Failed to {verb} absent.service: Unit \S+ {words}"):
            await systemctl(host, verb, "absent")


async def test_the_kubelet_is_not_stopped_under_an_alias(real_kernel, host):
    host.make_link("/run/systemd/system/alias.service", "kubelet.service")
    await systemctl(host, "daemon-reload")
    await systemctl(host, "start", "kubelet.service")
    with pytest.raises(HostError, match=r"alias.*kubelet\.service"):
        await services.stop(host, ["alias"])
    assert await active(host, "kubelet.service") == {"kubelet.service"}


async def test_a_socket_does_not_start_a_stopped_service(real_kernel, host):
    units = {
        "asked.service": service(),
        "asked.socket": "[Socket]\nListenStream=/run/asked.sock\nRemoveOnStop=yes\n",
    }
    await install(host, units)
    await systemctl(host, "start", "asked.socket")
    await services.stop(host, ["asked"])
    assert not host.find("/run/asked.sock")
    await services.restore(host)
    assert await active(host, *units) == {"asked.socket"}


async def test_a_service_that_fails_to_start_stays_on_record(real_kernel, host):
    settings = "ExecStartPre=/usr/bin/mkdir /run/once\nExecStart=/usr/bin/sleep infinity"
    await install(host, {"once.service": service(settings=settings)})
    await systemctl(host, "start", "once")
    await services.stop(host, ["gpuagent", "once"])
    with pytest.raises(HostError, match=r"once\.service"):
        await services.restore(host)
    assert (await active(host, AGENT), services.stopped(host)) == ({AGENT}, ("once",))
    await host.execute(["rmdir", "/run/once"], deadline=60)
    await services.restore(host)
    assert await active(host, "once.service") == {"once.service"}
