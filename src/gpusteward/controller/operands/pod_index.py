"""An index of the operands' pods and node labels, with a constant cost for each change. No I/O."""

from collections import Counter
from collections.abc import Mapping, Set

from gpusteward.controller.cache.operands import OperandPod
from gpusteward.controller.operands.agent import AGENT

_Build = tuple[str, str]  # an operand's name and a build's id, which is empty but for drivers


class PodIndex:
    """Tells which operands run where, and which pods cannot start."""

    def __init__(self) -> None:
        self.knows_all_nodes = False  # `set_labels` has been called for every node
        self.stuck: dict[str, dict[str, OperandPod]] = {}  # by operand, then by the pod's key
        self._pods_by_node: dict[str, dict[str, OperandPod]] = {}  # then by key; not the agents
        self._pod_counts = Counter[str]()
        self._build_pod_counts = Counter[_Build]()
        self._labels_by_node: dict[str, frozenset[_Build]] = {}
        self._label_counts = Counter[_Build]()

    def operands_on(self, node: str) -> frozenset[str]:
        """Return the operands that have a pod on the node, even a terminating one."""
        return frozenset(pod.component for pod in self._pods_by_node.get(node, {}).values())

    def pods_of(self, operand: str, node: str) -> dict[str, OperandPod]:
        """Return an operand's pods on a node, by namespace/name."""
        pods = self._pods_by_node.get(node, {})
        return {key: pod for key, pod in pods.items() if pod.component == operand}

    def has_pods(self, operand: str, build_id: str = "") -> bool:
        return self._build_pod_counts[operand, build_id] > 0

    def is_in_use(self, operand: str, build_id: str) -> bool:
        """Whether any node has the build's labels or pod, even a node with no agent."""
        return self.has_pods(operand, build_id) or (operand, build_id) in self._label_counts

    def is_on_no_node(self, operand: str) -> bool:
        """Whether it is certain that no node has the operand's label or pod."""
        labelled = any(name == operand for name, _ in self._label_counts)
        return self.knows_all_nodes and not labelled and not self._pod_counts[operand]

    def set_labels(self, node: str, operands: Set[str], build_ids: Mapping[str, str]) -> set[str]:
        """Record a node's labels. Return the operands of which a build has lost its last node."""
        before = self._labels_by_node.pop(node, frozenset())
        if after := frozenset((name, build_ids.get(name, "")) for name in operands):
            self._labels_by_node[node] = after
        self._label_counts += Counter(after - before)
        self._label_counts -= Counter(before - after)
        return {name for name, id in before if (name, id) not in self._label_counts}

    def add(self, key: str, pod: OperandPod) -> None:
        self._pod_counts[pod.component] += 1
        self._build_pod_counts[pod.component, pod.build] += 1
        if pod.node and pod.component != AGENT:
            self._pods_by_node.setdefault(pod.node, {})[key] = pod
        if pod.stuck:
            self.stuck.setdefault(pod.component, {})[key] = pod

    def remove(self, key: str, pod: OperandPod) -> None:
        self._pod_counts[pod.component] -= 1
        self._build_pod_counts[pod.component, pod.build] -= 1
        if pod.node and pod.component != AGENT:
            _remove(self._pods_by_node, pod.node, key)
        if pod.stuck:
            _remove(self.stuck, pod.component, key)

    def why_stuck(self, operand: str, ignored_nodes: Set[str]) -> str:
        """Say why an operand's pods cannot start; nothing if all of those are on ignored nodes."""
        stuck = self.stuck[operand]
        keys = [key for key, pod in stuck.items() if pod.node not in ignored_nodes]
        if not keys:
            return ""
        first = stuck[min(keys)]
        others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
        return f"{first.stuck} (on {first.node}{others})"


def _remove(groups: dict[str, dict[str, OperandPod]], group: str, key: str) -> None:
    del groups[group][key]
    if not groups[group]:
        del groups[group]
