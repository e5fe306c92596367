"""A pod's status, derived from the states of its containers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gpusteward.api.meta import timestamp
from gpusteward_lab.light.pod_spec import LOOPBACK, Container, Pod


@dataclass(eq=False)
class ContainerState:
    """The state of one container, as its pod's status shows it."""

    container: Container
    starts: int = 0
    ready: bool = False
    state: dict[str, Any] = field(
        default_factory=lambda: {"waiting": {"reason": "ContainerCreating"}}
    )
    last_state: dict[str, Any] = field(default_factory=dict)

    @property
    def exit_code(self) -> int | None:
        return self.state["terminated"]["exitCode"] if "terminated" in self.state else None

    def wait(self, reason: str, message: str) -> None:
        self._enter("waiting", reason=reason, message=message)

    def run(self) -> None:
        self.starts += 1
        self._enter("running", startedAt=timestamp())

    def end(self, code: int, output: str) -> None:
        self._enter(
            "terminated",
            exitCode=code,
            reason="Error" if code else "Completed",
            message=output,
            startedAt=self.state.get("running", {}).get("startedAt"),
            finishedAt=timestamp(),
        )

    def _enter(self, state: str, **details: object) -> None:
        if "terminated" in self.state:
            self.last_state = self.state
        self.state, self.ready = {state: details}, False


def earlier_starts(pod: Pod, container: Container) -> int:
    """Return how often a container had started before this boot."""
    for status in pod.status.container_statuses:
        if status.name == container.name:
            return status.restart_count + (
                status.restart_count > 0 or "waiting" not in status.state
            )
    return 0


def phase_of(states: Sequence[ContainerState], inits: Sequence[ContainerState] = ()) -> str:
    """Return a pod's phase. A container that will be restarted waits, so `terminated` is final."""
    if any(state.exit_code for state in inits):
        return "Failed"
    codes = [state.exit_code for state in states]
    if None not in codes:
        return "Failed" if any(codes) else "Succeeded"
    return "Running" if all(state.starts for state in states) else "Pending"


def pod_status(
    states: Sequence[ContainerState],
    inits: Sequence[ContainerState],
    started: str,
    ready_since: str,
) -> dict[str, Any]:
    """Return a pod's status, as the body of a strategic merge patch."""
    ready = str(all(state.ready for state in states))
    conditions = [
        ("Initialized", str(all(state.ready for state in inits)), started),
        ("ContainersReady", ready, ready_since),
        ("Ready", ready, ready_since),
    ]
    return {
        "phase": phase_of(states, inits),
        "hostIP": LOOPBACK,
        "startTime": started,
        "conditions": [
            {"type": kind, "status": status, "lastTransitionTime": since}
            for kind, status, since in conditions
        ],
        "initContainerStatuses": [_container_status(state) for state in inits],
        "containerStatuses": [_container_status(state) for state in states],
    }


def _container_status(state: ContainerState) -> dict[str, Any]:
    return {
        "name": state.container.name,
        "image": state.container.image,
        "imageID": state.container.image,
        "ready": state.ready,
        "started": "running" in state.state,
        "restartCount": max(state.starts - 1, 0),
        "state": state.state,
        "lastState": state.last_state,
    }
