"""Evicts or deletes a pod. `key` is namespace/name; the UID spares a successor of that name."""

from gpusteward.kube.api import Api
from gpusteward.kube.kinds import POD


async def evict(api: Api, key: str, uid: str) -> None:
    """Evict a pod. Raises ApiError, with the code 429 if a PodDisruptionBudget forbids it."""
    namespace, _, name = key.partition("/")
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name},
        "deleteOptions": {"preconditions": {"uid": uid}},
    }
    # A PodDisruptionBudget answers with "too many requests", which waiting here would not change.
    await api.send("POST", POD.path(name, namespace, "eviction"), eviction, retry_throttled=False)


async def delete_pod(api: Api, key: str, uid: str, *, at_once: bool = False) -> None:
    """Delete a pod, whatever its PodDisruptionBudget says. `at_once` skips its grace period."""
    namespace, _, name = key.partition("/")
    options = {"preconditions": {"uid": uid}} | ({"gracePeriodSeconds": 0} if at_once else {})
    await api.send("DELETE", POD.path(name, namespace), options)
