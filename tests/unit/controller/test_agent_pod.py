from gpusteward.api.policy import HostPaths
from gpusteward.controller.operands.agent import AgentSettings, agent_template


def test_the_agent_has_the_hosts_pids_so_that_a_check_can_start_cuda():
    """A check runs over the host's /proc, in which libcuda looks up its own threads."""
    pod = agent_template(AgentSettings("any"), HostPaths(), "info").template["spec"]
    assert pod["hostPID"] is True
