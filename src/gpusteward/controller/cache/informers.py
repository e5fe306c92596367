"""The controller's one set of informers. Every reconciler reads them, and subscribes to them."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from gpusteward.api.labels import APP_LABEL, COMPONENT_LABEL
from gpusteward.api.policy import POLICY_NAME, PolicySpec
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.api.profile import GPUProfile
from gpusteward.controller.cache.config_maps import ConfigMapRecord, config_map_record
from gpusteward.controller.cache.nodes import GPUNodeRecord, node_record
from gpusteward.controller.cache.operands import DaemonSetRecord, daemon_set_record, operand_pod
from gpusteward.controller.gpu_pods import uid_of_rejected_pod
from gpusteward.kube.api import Api
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import (
    CONFIG_MAP,
    DAEMON_SET,
    GPU_NODE,
    GPU_POLICY,
    GPU_PROFILE,
    NODE,
    POD,
)
from gpusteward.vendors.common.pod_templates import PRODUCT_LABELS

T = TypeVar("T")


class SharedInformer(Informer[T]):
    """An informer that passes each change to all of its subscribers, in order."""

    def __init__(
        self,
        api: Api,
        path: str,
        decode: Callable[[msgspec.Raw], T],
        selectors: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(api, path, decode, self._dispatch, selectors)
        self._handlers: list[Callable[[str, T | None, T | None], None]] = []

    def subscribe(self, handler: Callable[[str, T | None, T | None], None]) -> None:
        """Have `handler(key, old, new)` called after each change."""
        self._handlers.append(handler)

    def _dispatch(self, key: str, old: T | None, new: T | None) -> None:
        for handler in self._handlers:
            handler(key, old, new)


class Cache:
    """All objects that the controller watches. Users' pods are listed only when they matter."""

    def __init__(self, api: Api, namespace: str) -> None:
        self.namespace = namespace
        decoder = msgspec.json.Decoder
        self.policies = SharedInformer(api, GPU_POLICY.path(), decoder(GPUPolicy).decode)
        self.profiles = SharedInformer(api, GPU_PROFILE.path(), decoder(GPUProfile).decode)
        self.nodes = SharedInformer(api, NODE.path(), node_record)
        self.gpu_nodes = SharedInformer(api, GPU_NODE.path(), decoder(GPUNodeRecord).decode)
        self.config_maps = SharedInformer(
            api, CONFIG_MAP.path(namespace=namespace), config_map_record
        )
        self.daemon_sets = SharedInformer(
            api, DAEMON_SET.path(namespace=namespace), daemon_set_record
        )
        ours = f"{APP_LABEL}={PRODUCT_LABELS[APP_LABEL]},{COMPONENT_LABEL}!=controller"
        self.operand_pods = SharedInformer(
            api, POD.path(namespace=namespace), operand_pod, {"labelSelector": ours}
        )
        # Each failed pod's UID if the kubelet has refused it a GPU, or else an empty string.
        self.failed_pods = SharedInformer(
            api, POD.path(), uid_of_rejected_pod, {"fieldSelector": "status.phase=Failed"}
        )
        self._required: tuple[Informer[Any], ...] = (
            self.policies,
            self.profiles,
            self.config_maps,
            self.nodes,
            self.gpu_nodes,
            self.daemon_sets,
            self.operand_pods,
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for informer in (*self._required, self.failed_pods):
                group.create_task(informer.run())

    async def wait_until_synced(self) -> None:
        """Wait for the first complete lists. Half of them would look like missing agents."""
        for informer in self._required:
            await informer.synced.wait()

    @property
    def gpu_policy(self) -> GPUPolicy | None:
        return self.policies.items.get(POLICY_NAME)

    @property
    def policy(self) -> PolicySpec | None:
        """The spec of the GPUPolicy."""
        return self.gpu_policy.spec if self.gpu_policy else None

    def config_map(self, name: str) -> ConfigMapRecord | None:
        return self.config_maps.items.get(f"{self.namespace}/{name}")

    def config_data(self, name: str) -> dict[str, str] | None:
        config_map = self.config_map(name)
        return config_map.data if config_map else None

    def daemon_set(self, name: str) -> DaemonSetRecord | None:
        return self.daemon_sets.items.get(f"{self.namespace}/{name}")
