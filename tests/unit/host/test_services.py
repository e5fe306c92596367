import pytest

from gpusteward.host import services
from gpusteward.host.base import HostError
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine


class Host(SimulatedHost):
    """It fails one systemctl call, before or after that takes effect."""

    failing, takes_effect = None, False

    def __init__(self):
        super().__init__(Machine("n=mi300x,services=gpuagent+exporter"))

    async def execute(self, argv, **options):
        if (argv[-3], argv[-1]) != self.failing:
            return await super().execute(argv, **options)
        self.failing = None
        if self.takes_effect:
            await super().execute(argv, **options)
        raise HostError("cut short")

    @property
    def running(self):
        return set(self.machine.boot.services)


async def test_only_the_services_that_ran_are_started_again():
    host, names = Host(), ("gpuagent", "absent", "exporter.service")
    await services.stop(host, names)
    await services.stop(host, names)
    assert (host.running, services.stopped(host)) == (set(), names)
    await services.restore(host)
    assert (host.running, services.stopped(host)) == ({"gpuagent", "exporter"}, ())
    assert [write.data for write in host.machine.journal] == [
        "stop -- gpuagent.service",
        "stop -- exporter.service",
        "start -- exporter.service",
        "start -- gpuagent.service",
    ]


@pytest.mark.parametrize("takes_effect", [False, True])
@pytest.mark.parametrize("again", [False, True])
async def test_a_stop_that_is_cut_short_is_still_undone(takes_effect, again):
    host = Host()
    host.failing, host.takes_effect = ("stop", "gpuagent.service"), takes_effect
    with pytest.raises(HostError):
        await services.stop(host, ["gpuagent"])
    assert services.stopped(host) == services.unsure(host) == ("gpuagent",)
    if again:
        await services.stop(host, ["gpuagent"])
        assert host.running == {"exporter"}
    await services.restore(host)
    assert host.running == {"gpuagent", "exporter"}


async def test_a_service_that_fails_to_start_holds_up_no_other():
    host = Host()
    await services.stop(host, ["gpuagent", "exporter"])
    host.failing = ("start", "exporter.service")
    with pytest.raises(HostError):
        await services.restore(host)
    assert (host.running, services.stopped(host)) == ({"gpuagent"}, ("exporter",))


@pytest.mark.parametrize("name", ["*", "gpu*", "--all", "a b", "", "kubelet", "k3s-agent.service"])
async def test_patterns_and_what_the_node_needs_are_never_stopped(name):
    host = Host()
    with pytest.raises(HostError):
        await services.stop(host, [name])
    assert (host.machine.journal, services.stopped(host)) == ([], ())


async def test_a_dependent_whose_name_systemctl_quotes_is_started_again():
    class Quoting(Host):
        async def execute(self, argv, **options):
            output = await super().execute(argv, **options)
            return output.replace(r"By=vm@a\x2db.service", r'By="vm@a\\x2db.service"')

    host, dependent = Quoting(), r"vm@a\x2db"
    host.put_file(f"/run/systemd/system/{dependent}.service", b"Requires=gpuagent.service\n")
    await host.execute([*services.SYSTEMCTL, "start", dependent], deadline=60)
    await services.stop(host, ["gpuagent"])
    assert host.running == {"exporter"}
    await services.restore(host)
    assert host.running == {"gpuagent", "exporter", dependent}


@pytest.mark.parametrize("daemon", ["kubelite", "containerd"])
def test_microk8s_own_kubelet_and_runtime_are_refused(daemon):
    assert services.why_unstoppable(f"snap.microk8s.daemon-{daemon}")
