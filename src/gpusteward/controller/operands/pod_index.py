"""Where the operands' pods and labels are, at a cost that does not grow with the fleet. No I/O."""

from collections import Counter
from collections.abc import Mapping, Set

from gpusteward.controller.cache.operands import OperandPod
from gpusteward.controller.operands.agent import AGENT
from gpusteward.controller.operands.driver_spec import ORIGINAL


class PodIndex:
    def __init__(self) -> None:
        self.nodes_known = False
        self.stuck: dict[str, dict[str, OperandPod]] = {}  # by operand, then by the pod's key
        self._pods_on: dict[str, dict[str, OperandPod]] = {}  # by node, then by the pod's key
        self._builds = Counter[tuple[str, str]]()
        self._pods = Counter[str]()
        self._labels_on: dict[str, frozenset[tuple[str, str]]] = {}  # each operand and its build
        self._labels = Counter[tuple[str, str]]()

    def pods_on(self, node: str) -> frozenset[str]:
        return frozenset(pod.component for pod in self._pods_on.get(node, {}).values())

    def pods_of(self, name: str, node: str) -> dict[str, OperandPod]:
        pods = self._pods_on.get(node, {})
        return {key: pod for key, pod in pods.items() if pod.component == name}

    def has_pods(self, name: str, build: str) -> bool:
        return self._builds[name, build] > 0

    def is_in_use(self, name: str, build: str) -> bool:
        """Whether any node has the build's labels or pod, be it a node with no agent."""
        return self.has_pods(name, build) or (name, build) in self._labels

    def nowhere(self, name: str) -> bool:
        """Whether it is certain that no node has the operand's label or pod."""
        labelled = any(operand == name for operand, _ in self._labels)
        return self.nodes_known and not labelled and not self._pods[name]

    def label(self, node: str, operands: Set[str], builds: Mapping[str, str]) -> set[str]:
        """Note a node's labels, and return the operands of which a build has lost its last node."""
        before = self._labels_on.pop(node, frozenset())
        if after := frozenset((name, builds.get(name, ORIGINAL)) for name in operands):
            self._labels_on[node] = after
        self._labels += Counter(after - before)
        self._labels -= Counter(before - after)
        return {name for name, build in before if (name, build) not in self._labels}

    def count(self, key: str, pod: OperandPod, change: int) -> None:
        """Add a pod with 1, or take it away with -1."""
        name = pod.component
        self._pods[name] += change
        self._builds[name, pod.build] += change
        if pod.node and name != AGENT and change > 0:
            self._pods_on.setdefault(pod.node, {})[key] = pod
        elif pod.node and name != AGENT:
            del self._pods_on[pod.node][key]
            if not self._pods_on[pod.node]:
                del self._pods_on[pod.node]
        if pod.stuck and change > 0:
            self.stuck.setdefault(name, {})[key] = pod
        elif pod.stuck:
            del self.stuck[name][key]
            if not self.stuck[name]:
                del self.stuck[name]

    def why_stuck(self, name: str, passed_over: Set[str]) -> str:
        """Say why an operand's pods cannot start; nothing if all those are on passed-over nodes."""
        pods = {key: pod for key, pod in self.stuck[name].items() if pod.node not in passed_over}
        if not pods:
            return ""
        first = pods[min(pods)]
        others = f" and {len(pods) - 1} more" if len(pods) > 1 else ""
        return f"{first.stuck} (on {first.node}{others})"
