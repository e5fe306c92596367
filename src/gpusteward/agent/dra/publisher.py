"""Talks to the API server for DRA: detects its support, writes ResourceSlices and reads claims."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

import msgspec

from gpusteward.agent.checkpoint import AllocatedDevice, Claim
from gpusteward.agent.dra.slices import Json, Pool, dry_run_pool
from gpusteward.api.meta import Metadata, Model, clip
from gpusteward.api.node import DraSupport
from gpusteward.api.resources import DRA_DRIVER
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_NODE, RESOURCE_CLAIM, RESOURCE_SLICE
from gpusteward.kube.queue import KeyedQueue
from gpusteward.kubelet.types import ClaimRef

_NO_API = f"the cluster does not serve {RESOURCE_SLICE.api_version}, as Kubernetes 1.34 does"
_NO_COUNTERS = "the API server's feature gate DRAPartitionableDevices is off"
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
_LAST_MINOR_WITH_MIXED_SLICES = 34
_POD_CLAIM_NAME = "resource.kubernetes.io/pod-claim-name"

VERSION_POLL_INTERVAL = 30.0


def support_after_refusal(error: ApiError) -> DraSupport:
    """Return the support of an API server that has refused a ResourceSlice."""
    return DraSupport(clip(f"the API server refuses ResourceSlices: {error}", 800))


class _SliceMetadata(Metadata, frozen=True):
    owner_references: tuple[dict[str, Any], ...] = ()


class _ResourceSlice(Model, frozen=True):
    metadata: _SliceMetadata
    spec: Json


class _AllocationResult(Model, frozen=True):
    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None


class _Devices(Model, frozen=True):
    results: tuple[_AllocationResult, ...] = ()


class _Allocation(Model, frozen=True):
    devices: _Devices = _Devices()


class _Consumer(Model, frozen=True):
    resource: str
    name: str
    uid: str


class _ClaimStatus(Model, frozen=True):
    allocation: _Allocation = _Allocation()
    reserved_for: tuple[_Consumer, ...] = ()


class _ClaimMetadata(Metadata, frozen=True):
    annotations: dict[str, str] = msgspec.field(default_factory=dict)


class _ResourceClaim(Model, frozen=True):
    metadata: _ClaimMetadata
    status: _ClaimStatus = _ClaimStatus()


class _Version(Model, frozen=True):
    minor: str = ""  # some providers add a suffix, and some builds leave it empty

    @property
    def may_want_counters_apart(self) -> bool:
        digits = re.match(r"[0-9]+", self.minor)
        return digits is None or int(digits[0]) > _LAST_MINOR_WITH_MIXED_SLICES


_decode_slice = msgspec.json.Decoder(_ResourceSlice).decode


class SlicePublisher:
    """Keeps the node's ResourceSlices equal to the pools that were last published."""

    def __init__(self, api: Api, node: str) -> None:
        self.error = ""  # why the slices are not as they should be
        self._api = api
        self._node = node
        self._wake: Callable[[], None] = lambda: None
        self._counters_apart = False
        self._pools: Mapping[str, Pool] | None = None
        self._owner = ""
        self._queue = KeyedQueue(self._write, "slices", longest_retry=10)
        selector = {"fieldSelector": f"spec.nodeName={node},spec.driver={DRA_DRIVER}"}
        self._slices = Informer(api, RESOURCE_SLICE.path(), _decode_slice, self._changed, selector)

    async def support(self) -> DraSupport:
        """Return what the API server supports of DRA. Raises ApiError.

        No API reports feature gates, so this creates a slice as a dry run.
        """
        try:
            try:
                kept, self._counters_apart = await self._try_counters(apart=False), False
            except ApiError as error:
                if error.code != HTTPStatus.UNPROCESSABLE_ENTITY:
                    raise
                kept, self._counters_apart = await self._try_counters(apart=True), True
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return DraSupport(_NO_API)
            if error.code in _REFUSALS:
                return support_after_refusal(error)
            raise
        self._queue.add(self._node)  # the counters may belong in other slices now
        return DraSupport(on_demand_obstacle="" if kept else _NO_COUNTERS)

    async def claim(self, ref: ClaimRef) -> Claim | None:
        """Read a claim. None if it is gone, or has no device of this driver. Raises ApiError.

        With no UID, any claim of that name will do.
        """
        try:
            raw = await self._api.get(RESOURCE_CLAIM.path(ref.name, ref.namespace))
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            raise
        stored = msgspec.json.decode(raw, type=_ResourceClaim)
        devices = tuple(
            # A container names a request, and not which of its alternatives was met.
            AllocatedDevice(
                result.request.partition("/")[0],
                result.pool,
                result.device,
                bool(result.admin_access),
            )
            for result in stored.status.allocation.devices.results
            if result.driver == DRA_DRIVER
        )
        if not devices or ref.uid not in ("", stored.metadata.uid):
            return None
        pods = {
            consumer.uid: f"{ref.namespace}/{consumer.name}"
            for consumer in stored.status.reserved_for
            if consumer.resource == "pods"
        }
        pod_claim_name = stored.metadata.annotations.get(_POD_CLAIM_NAME, "")
        return Claim(f"{ref.namespace}/{ref.name}", devices, pods, pod_claim_name=pod_claim_name)

    def publish(self, pools: Mapping[str, Pool], owner: str) -> None:
        """Have these pools written. `owner` is the GPUNode's UID, so the slices go when it does."""
        if (pools, owner) != (self._pools, self._owner):
            self._pools, self._owner = pools, owner
            self._queue.add(self._node)

    @property
    def synced(self) -> bool:
        """Whether the node's slices have been listed."""
        return self._slices.synced.is_set()

    @property
    def confirmed(self) -> bool:
        """Whether the API server has exactly the pools that were last published."""
        return self.synced and not self._outdated()

    @property
    def shown(self) -> set[str]:
        """Return the names of the devices that the scheduler can see."""
        slices = self._slices.items.values()
        return {device["name"] for stored in slices for device in stored.spec.get("devices") or ()}

    async def keep_slices(self, wake: Callable[[], None]) -> None:
        """Watch the slices, and write them whenever they differ from the pools.

        The kubelet deletes them when it starts, and when a plugin stays away.
        """
        self._wake = wake
        async with asyncio.TaskGroup() as group:
            group.create_task(self._slices.run())
            await self._slices.synced.wait()
            wake()
            group.create_task(self._follow_upgrade())
            await self._queue.run()

    async def _follow_upgrade(self) -> None:
        """Move counters into slices of their own when the control plane leaves Kubernetes 1.34.

        A newer API server still serves a stored slice with both counters and devices, but the
        scheduler ignores those devices.
        """
        while True:
            await asyncio.sleep(VERSION_POLL_INTERVAL)
            has_counters = any(pool.counters for pool in (self._pools or {}).values())
            if has_counters and not self._counters_apart:
                with contextlib.suppress(ApiError, msgspec.DecodeError):
                    version = msgspec.json.decode(await self._api.get("/version"), type=_Version)
                    if version.may_want_counters_apart:
                        await self.support()

    def _changed(self, *_: object) -> None:
        self._queue.add(self._node)
        self._wake()

    async def _try_counters(self, *, apart: bool) -> bool:
        """Whether the API server keeps the counters of a slice in a dry run. Raises ApiError."""
        content = dry_run_pool().contents(counters_apart=apart)[0]
        body = self._body(self._spec(self._node, 1, 1, content), owned=False)
        raw = await self._api.send("POST", RESOURCE_SLICE.path(), body, params={"dryRun": "All"})
        return bool(msgspec.json.decode(raw)["spec"].get("sharedCounters"))

    def _outdated(self) -> dict[str, list[_ResourceSlice]]:
        """Return the stored slices of each pool that is not as it should be."""
        if self._pools is None:
            return {}
        by_pool: dict[str, list[_ResourceSlice]] = {pool: [] for pool in self._pools}
        for stored in self._slices.items.values():
            by_pool.setdefault(stored.spec["pool"]["name"], []).append(stored)

        def is_current(pool: str, slices: Sequence[_ResourceSlice]) -> bool:
            wanted, actual = self._specs(pool, _generation(slices)), list(map(_stored_spec, slices))
            owners = [ref["uid"] for stored in slices for ref in stored.metadata.owner_references]
            same = len(actual) == len(wanted) and all(spec in actual for spec in wanted)
            return same and owners == [self._owner] * len(slices)

        return {pool: slices for pool, slices in by_pool.items() if not is_current(pool, slices)}

    async def _write(self, _: str) -> None:
        """Bring every outdated pool to its next generation.

        What is written goes into the cache at once, or a slice might be made twice.
        """
        before = self.error
        try:
            for pool, slices in self._outdated().items():
                specs = self._specs(pool, _generation(slices) + 1)
                for extra in slices[len(specs) :]:
                    await self._delete(extra)
                for index, spec in enumerate(specs):
                    await self._put(spec, slices[index] if index < len(slices) else None)
            self.error = ""
        except ApiError as error:
            self.error = before if error.raced else str(error)
            raise
        finally:
            self._wake()

    async def _put(self, spec: Json, old: _ResourceSlice | None) -> None:
        """Create a slice, or replace `old`. Raises ApiError if the server alters the slice."""
        body, name = self._body(spec), old.metadata.name if old else ""
        if old:
            body["metadata"] |= {"name": name, "resourceVersion": old.metadata.resource_version}
        raw = await self._api.send("PUT" if old else "POST", RESOURCE_SLICE.path(name), body)
        stored = _decode_slice(raw)
        if _stored_spec(stored) != spec:
            # Without its counters, the scheduler would hand out partitions that overlap.
            await self._delete(stored)
            raise ApiError(0, "the API server drops or changes fields of ResourceSlices")
        self._slices.items[stored.metadata.name] = stored

    async def _delete(self, old: _ResourceSlice) -> None:
        try:
            await self._api.send("DELETE", RESOURCE_SLICE.path(old.metadata.name))
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
        self._slices.items.pop(old.metadata.name, None)

    def _specs(self, pool: str, generation: int) -> list[Json]:
        """Return the spec of each slice that a pool is to have."""
        wanted = (self._pools or {}).get(pool, Pool())
        contents = wanted.contents(counters_apart=self._counters_apart)
        return [self._spec(pool, generation, len(contents), content) for content in contents]

    def _spec(self, pool: str, generation: int, count: int, content: Json) -> Json:
        pool_json = {"name": pool, "generation": generation, "resourceSliceCount": count}
        return {"driver": DRA_DRIVER, "nodeName": self._node, "pool": pool_json, **content}

    def _body(self, spec: Json, *, owned: bool = True) -> Json:
        """Return a whole ResourceSlice.

        The server chooses its name, so that no other node's agent can take the name first.
        """
        owner = {**GPU_NODE.header, "name": self._node, "uid": self._owner}
        name = f"{self._node[:200].rstrip('.-')}-{DRA_DRIVER}-"
        metadata = {"generateName": name, "ownerReferences": [owner] * owned}
        return {**RESOURCE_SLICE.header, "metadata": metadata, "spec": spec}


def _generation(slices: Sequence[_ResourceSlice]) -> int:
    return max((stored.spec["pool"]["generation"] for stored in slices), default=0)


def _stored_spec(stored: _ResourceSlice) -> Json:
    return {key: value for key, value in stored.spec.items() if value is not None}
