"""Reads a cluster once, for a command to decide on."""

import asyncio
import difflib
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from datetime import datetime
from http import HTTPStatus
from typing import TypeVar

import msgspec

from gpusteward.api import names
from gpusteward.api.meta import Metadata, Model
from gpusteward.api.node import GPUNode
from gpusteward.api.policy import POLICY_NAME, PolicySpec
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile
from gpusteward.cli import output
from gpusteward.cli.failures import explained
from gpusteward.cli.view import NO_POLICY, ClusterView
from gpusteward.config import formats
from gpusteward.controller.cache.nodes import config_data, node_record
from gpusteward.controller.main import LEASE_NAME
from gpusteward.controller.node_spec import Catalog
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import CONFIG_MAP, GPU_NODE, GPU_POLICY, GPU_PROFILE, LEASE, NODE, Kind

T = TypeVar("T")

decode_gpu_node = msgspec.json.Decoder(GPUNode).decode
decode_policy = msgspec.json.Decoder(GPUPolicy).decode
decode_profile = msgspec.json.Decoder(GPUProfile).decode

# Twice a Lease's duration, since this machine's clock need not agree with the controller's.
_LEASE_PATIENCE = 30


class _LeaseSpec(Model, frozen=True):
    holder_identity: str = ""
    renew_time: datetime | None = None


class _Lease(Model, frozen=True):
    metadata: Metadata
    spec: _LeaseSpec = _LeaseSpec()


def connected(cluster: ConnectionFlags, work: Callable[[Api], Awaitable[T]]) -> T:
    """Do a command's work. A cluster that will not answer ends the command as bad input."""

    async def run() -> T:
        async with Api.connect(cluster) as api:
            return await work(api)

    try:
        return asyncio.run(run())
    except ApiError as error:
        output.abort(explained(error))


async def listed(
    api: Api, kind: Kind, decode: Callable[[msgspec.Raw], T], **selectors: str
) -> list[T]:
    return [decode(raw) async for page in api.pages(kind.path(), selectors) for raw in page.items]


async def read_view(api: Api) -> ClusterView:
    gpu_nodes = await listed(api, GPU_NODE, decode_gpu_node)
    nodes = await listed(api, NODE, node_record)
    stored = await read_policy(api)
    profiles = await listed(api, GPU_PROFILE, decode_profile)
    policy = stored.spec if stored else None
    namespace, absence = await find_controller(api)
    return ClusterView(
        nodes={each.name: each for each in nodes},
        gpu_nodes={each.metadata.name: each for each in gpu_nodes},
        catalog=Catalog(
            policy,
            {each.metadata.name: each.spec.gpus for each in profiles},
            await read_configs(api, namespace, policy),
        ),
        namespace=namespace,
        controller_absence=absence,
        status=stored.status if stored else PolicyStatus(),
        annotations=stored.metadata.annotations if stored else {},
    )


async def read_policy(api: Api) -> GPUPolicy | None:
    policies = await listed(api, GPU_POLICY, decode_policy)
    return next((policy for policy in policies if policy.metadata.name == POLICY_NAME), None)


async def find_controller(api: Api) -> tuple[str, str]:
    """Return its namespace, and why it seems absent. Without a right to Leases, it is a guess."""
    decode = msgspec.json.Decoder(_Lease).decode
    try:
        leases = await listed(api, LEASE, decode, fieldSelector=f"metadata.name={LEASE_NAME}")
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
        return ClusterView.namespace, ""
    renewals = {each.spec.renew_time: each for each in leases if each.spec.renew_time}
    if not renewals:
        return ClusterView.namespace, "no gpusteward controller has ever led this cluster"
    lease = renewals[last := max(renewals)]
    leads = lease.spec.holder_identity and time.time() - last.timestamp() < _LEASE_PATIENCE
    absence = f"no gpusteward controller has led since {last:%Y-%m-%dT%H:%M:%SZ}"
    return lease.metadata.namespace, "" if leads else absence


async def read_configs(api: Api, namespace: str, policy: PolicySpec | None) -> formats.Sources:
    found: dict[str, formats.Data] = {}
    hidden = {}
    for format in formats.FORMATS:
        if not (name := format.config_map(policy)):
            continue
        try:
            found[name] = config_data(await api.get(CONFIG_MAP.path(name, namespace)))
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN:
                problem = f"this command cannot read ConfigMap {name}: {error}"
                hidden[format] = formats.Source(f"ConfigMap {name}", problem=problem)
            elif error.code != HTTPStatus.NOT_FOUND:
                raise
    return {**formats.sources(policy, found.get), **hidden}


async def choose(
    api: Api, view: ClusterView, named: Sequence[str], selector: str | None
) -> list[str]:
    """Return the GPU nodes that a command is about. With neither names nor selector, all."""
    if view.catalog.policy is None and not view.gpu_nodes:
        output.abort(NO_POLICY)
    everyone = view.nodes.keys() & view.gpu_nodes.keys()
    if selector is None:
        check_nodes(named, view.nodes, view.gpu_nodes)
        return sorted(set(named) or everyone)
    if named:
        output.abort("give either node names or --selector, not both")
    if not selector.strip():
        output.abort("--selector is empty, which would choose every node")
    matching = {each.name for each in await listed(api, NODE, node_record, labelSelector=selector)}
    if not matching & everyone:
        output.abort(f"no node with GPUs matches {selector}")
    if skipped := matching - everyone:
        output.warn(f"left out, as they have no GPUNode: {', '.join(sorted(skipped))}")
    return sorted(matching & everyone)


def check_nodes(named: Sequence[str], nodes: Collection[str], gpu_nodes: Collection[str]) -> None:
    for name in named:
        check_exists(name, nodes, gpu_nodes)
        if name not in gpu_nodes:
            output.abort(
                f"node {name} has no GPUNode: it has no GPU, or is labelled {names.PRESENT}=false"
            )


def check_exists(name: str, nodes: Collection[str], gpu_nodes: Collection[str]) -> None:
    if name not in nodes:
        close = difflib.get_close_matches(name, nodes, 1)
        some = ", ".join(sorted(gpu_nodes)[:10]) + ", ..." * (len(gpu_nodes) > 10)
        hint = f"did you mean {close[0]}?" if close else f"nodes with GPUs: {some or 'none'}"
        output.abort(f"there is no node {name}; {hint}")
