"""Leader election on a Lease.

Clocks differ between machines, so the times inside the Lease decide nothing. A candidate takes
over when the Lease has not changed for its whole duration by the candidate's own clock, and a
leader stops well before that, counted from the moment it sent its last good renewal.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Coroutine
from datetime import UTC, datetime
from http import HTTPStatus

import msgspec

from gpusteward.api.meta import Metadata, Model
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import LEASE

log = logging.getLogger(__name__)


class _Spec(Model, frozen=True):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    lease_transitions: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None


class _Lease(Model, frozen=True):
    metadata: Metadata
    spec: _Spec = _Spec()


class Election:
    """One process's candidacy. `connected` is set once the API server has answered."""

    def __init__(
        self, api: Api, namespace: str, name: str, identity: str, duration: float = 15
    ) -> None:
        self.connected = False
        self._api = api
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._duration = duration
        self._retry_period = duration / 7.5
        self._observed: _Lease | None = None
        self._observed_at = 0.0
        self._leads_until = 0.0

    def leading(self) -> bool:
        """Whether this process may act as the leader at this moment."""
        return time.monotonic() < self._leads_until

    async def run(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        """Run `work` whenever this process leads, and cancel it whenever it stops leading."""
        try:
            while True:
                await self._try_acquire(self._duration)
                if not self.leading():
                    await asyncio.sleep(self._retry_period)
                    continue
                log.info("%s leads", self._identity)
                async with asyncio.TaskGroup() as group:
                    task = group.create_task(work())
                    await self._keep_renewing()
                    task.cancel()
                log.warning("%s no longer leads", self._identity)
        finally:
            await self._release()

    async def _keep_renewing(self) -> None:
        while (remaining := self._leads_until - time.monotonic()) > 0:
            await asyncio.sleep(min(self._retry_period, remaining))
            await self._try_acquire(self._leads_until - time.monotonic())

    async def _try_acquire(self, timeout: float) -> None:
        started = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                held = await self._acquire_or_renew()
        except (ApiError, TimeoutError) as error:
            log.warning("cannot claim the lease: %s", str(error) or "timed out")
        else:
            self._leads_until = started + self._duration * 2 / 3 if held else 0

    async def _acquire_or_renew(self) -> bool:
        """Return whether this process holds the Lease afterwards."""
        if self.leading():  # No need to read first: the write fails if the Lease has changed.
            try:
                return await self._write_as_holder(self._observed)
            except ApiError as error:
                if not error.raced:
                    raise
        lease = await self._read()
        self.connected = True
        return await self._write_as_holder(lease)

    async def _write_as_holder(self, lease: _Lease | None) -> bool:
        """Write this process into the Lease, unless another holder's term is still running."""
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = lease.spec if lease else _Spec()
        if spec.holder_identity != self._identity:
            # A deleted Lease is waited out too: its holder may not have noticed yet.
            last = self._observed.spec if self._observed else spec
            unchanged_for = time.monotonic() - self._observed_at
            foreign = last.holder_identity not in ("", self._identity)
            if foreign and unchanged_for < last.lease_duration_seconds:
                return False
            spec = _Spec(self._identity, 0, spec.lease_transitions + bool(lease), now)
        seconds = math.ceil(self._duration)
        renewed = msgspec.structs.replace(spec, renew_time=now, lease_duration_seconds=seconds)
        await self._write(lease.metadata.resource_version if lease else "", renewed)
        return True

    async def _read(self) -> _Lease | None:
        try:
            return self._observe(await self._api.get(LEASE.path(self._name, self._namespace)))
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def _write(self, version: str, spec: _Spec) -> None:
        metadata = Metadata(self._name, resource_version=version)
        body = {**LEASE.header, "metadata": metadata, "spec": spec}
        method, name = ("PUT", self._name) if version else ("POST", "")
        self._observe(await self._api.send(method, LEASE.path(name, self._namespace), body))

    def _observe(self, body: bytes) -> _Lease:
        """Decode the Lease, and remember when it was last seen to change."""
        lease = msgspec.json.decode(body, type=_Lease)
        if lease != self._observed:
            self._observed, self._observed_at = lease, time.monotonic()
        return lease

    async def _release(self) -> None:
        """Hand the Lease back, so that the next leader need not wait it out."""
        if self.leading():
            self._leads_until = 0
            with contextlib.suppress(ApiError, TimeoutError):
                async with asyncio.timeout(2):
                    lease = await self._read()
                    if lease and lease.spec.holder_identity == self._identity:
                        vacant = msgspec.structs.replace(lease.spec, holder_identity="")
                        await self._write(lease.metadata.resource_version, vacant)
