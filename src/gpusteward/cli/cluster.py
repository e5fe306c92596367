"""What the commands do with the API server: connect, read, choose nodes, annotate and watch."""

import asyncio
import contextlib
import difflib
import random
import ssl
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from http import HTTPStatus
from typing import Any, TypeVar

import httpx2
import msgspec

from gpusteward.api.labels import PRESENT_LABEL
from gpusteward.api.meta import AnnotatedMetadata, Metadata, Model
from gpusteward.api.node import GPUNode
from gpusteward.api.policy import POLICY_NAME, PolicySpec
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile
from gpusteward.cli import output
from gpusteward.cli.view import NO_POLICY, ClusterView
from gpusteward.config import formats
from gpusteward.controller.cache.config_maps import config_data
from gpusteward.controller.cache.nodes import node_record
from gpusteward.controller.main import LEASE_NAME
from gpusteward.controller.node_spec import Catalog
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import CONFIG_MAP, GPU_NODE, GPU_POLICY, GPU_PROFILE, LEASE, NODE, Kind
from gpusteward.retry import RetryPolicy
from gpusteward.vendors.config_sources import read_sources
from gpusteward.vendors.registry import CONFIG_FORMATS

T = TypeVar("T")

decode_gpu_node = msgspec.json.Decoder(GPUNode).decode
decode_policy = msgspec.json.Decoder(GPUPolicy).decode
decode_profile = msgspec.json.Decoder(GPUProfile).decode

# Twice a Lease's duration, since this machine's clock need not agree with the controller's.
_LEASE_TIMEOUT = 30
_REDRAW_INTERVAL = 0.1
_CONFLICT_ATTEMPTS = 10
_CONFLICT_BACKOFF = RetryPolicy(0.02, 0.5)
_X509_WRONG_NAME = (62, 64)  # OpenSSL's codes for a host name and an address that do not match
_X509_OUT_OF_DATE = (9, 10)


class _LeaseSpec(Model, frozen=True):
    holder_identity: str = ""
    renew_time: datetime | None = None


class _Lease(Model, frozen=True):
    metadata: Metadata
    spec: _LeaseSpec = _LeaseSpec()


class _AnnotatedObject(Model, frozen=True):
    metadata: AnnotatedMetadata


def run(target: ConnectionFlags, work: Callable[[Api], Awaitable[T]]) -> T:
    """Connect, and return the result of `work`. A failed request ends the command as bad input."""

    async def connect_and_work() -> T:
        async with Api.connect(target) as api:
            return await work(api)

    try:
        return asyncio.run(connect_and_work())
    except ApiError as error:
        output.abort(describe_error(error))


async def list_objects(
    api: Api, kind: Kind, decode: Callable[[msgspec.Raw], T], **selectors: str
) -> list[T]:
    return [decode(raw) async for page in api.pages(kind.path(), selectors) for raw in page.items]


async def read_view(api: Api) -> ClusterView:
    gpu_nodes = await list_objects(api, GPU_NODE, decode_gpu_node)
    nodes = await list_objects(api, NODE, node_record)
    policy = await read_policy(api)
    profiles = await list_objects(api, GPU_PROFILE, decode_profile)
    spec = policy.spec if policy else None
    namespace, absence = await _find_controller(api)
    return ClusterView(
        nodes={node.name: node for node in nodes},
        gpu_nodes={gpu_node.metadata.name: gpu_node for gpu_node in gpu_nodes},
        catalog=Catalog(
            spec,
            {profile.metadata.name: profile.spec.gpus for profile in profiles},
            await read_configs(api, namespace, spec),
        ),
        namespace=namespace,
        controller_absence=absence,
        policy_status=policy.status if policy else PolicyStatus(),
        policy_annotations=policy.metadata.annotations if policy else {},
    )


async def read_policy(api: Api) -> GPUPolicy | None:
    policies = await list_objects(api, GPU_POLICY, decode_policy)
    return next((policy for policy in policies if policy.metadata.name == POLICY_NAME), None)


async def read_configs(api: Api, namespace: str, policy: PolicySpec | None) -> formats.Sources:
    """Read the vendors' ConfigMaps that a policy names. A forbidden one has that as its problem."""
    config_maps: dict[str, formats.Data] = {}
    forbidden = {}
    for format in CONFIG_FORMATS:
        if not (name := format.config_map(policy)):
            continue
        try:
            config_maps[name] = config_data(await api.get(CONFIG_MAP.path(name, namespace)))
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN:
                problem = f"this command cannot read ConfigMap {name}: {error}"
                forbidden[format] = formats.Source(f"ConfigMap {name}", problem=problem)
            elif error.code != HTTPStatus.NOT_FOUND:
                raise
    return {**read_sources(policy, config_maps.get), **forbidden}


async def _find_controller(api: Api) -> tuple[str, str]:
    """Return the controller's namespace and, if its Lease shows no leader, a message saying so.

    For a user who may not list Leases, this assumes the usual namespace and a running controller.
    """
    decode = msgspec.json.Decoder(_Lease).decode
    try:
        leases = await list_objects(api, LEASE, decode, fieldSelector=f"metadata.name={LEASE_NAME}")
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
        return ClusterView.namespace, ""
    by_renewal = {lease.spec.renew_time: lease for lease in leases if lease.spec.renew_time}
    if not by_renewal:
        return ClusterView.namespace, "no gpusteward controller has ever led this cluster"
    renewed = max(by_renewal)
    lease = by_renewal[renewed]
    is_held = lease.spec.holder_identity and time.time() - renewed.timestamp() < _LEASE_TIMEOUT
    absence = f"no gpusteward controller has led since {renewed:%Y-%m-%dT%H:%M:%SZ}"
    return lease.metadata.namespace, "" if is_held else absence


async def choose_nodes(
    api: Api, view: ClusterView, named: Sequence[str], selector: str | None
) -> list[str]:
    """Return the GPU nodes that are named or selected. With neither, return every GPU node."""
    if view.catalog.policy is None and not view.gpu_nodes:
        output.abort(NO_POLICY)
    gpu_nodes = view.nodes.keys() & view.gpu_nodes.keys()
    if selector is None:
        check_gpu_nodes(named, view.nodes, view.gpu_nodes)
        return sorted(set(named) or gpu_nodes)
    if named:
        output.abort("give either node names or --selector, not both")
    if not selector.strip():
        output.abort("--selector is empty, which would choose every node")
    nodes = await list_objects(api, NODE, node_record, labelSelector=selector)
    matching = {node.name for node in nodes}
    if not matching & gpu_nodes:
        output.abort(f"no node with GPUs matches {selector}")
    if skipped := matching - gpu_nodes:
        output.warn(f"left out, as they have no GPUNode: {', '.join(sorted(skipped))}")
    return sorted(matching & gpu_nodes)


def check_gpu_nodes(
    named: Sequence[str], nodes: Collection[str], gpu_nodes: Collection[str]
) -> None:
    """End the command unless every named node exists and has a GPUNode."""
    for name in named:
        check_node_exists(name, nodes, gpu_nodes)
        if name not in gpu_nodes:
            output.abort(
                f"node {name} has no GPUNode: it has no GPU, or is labelled {PRESENT_LABEL}=false"
            )


def check_node_exists(name: str, nodes: Collection[str], gpu_nodes: Collection[str]) -> None:
    """End the command, with a suggestion, if there is no such node."""
    if name not in nodes:
        similar = difflib.get_close_matches(name, nodes, 1)
        listed = ", ".join(sorted(gpu_nodes)[:10]) + ", ..." * (len(gpu_nodes) > 10)
        hint = f"did you mean {similar[0]}?" if similar else f"nodes with GPUs: {listed or 'none'}"
        output.abort(f"there is no node {name}; {hint}")


async def edit_annotations(
    api: Api, path: str, edit: Callable[[Mapping[str, str]], Mapping[str, str]]
) -> None:
    """Set the annotations that `edit` makes of the present ones, and remove those that are empty.

    This is a merge patch, which owns these keys alone. With an apply, the controller would take a
    Node's annotations for its own and remove them. A conflict with another writer is retried.
    Raises ApiError.
    """
    for attempt in range(1, _CONFLICT_ATTEMPTS + 1):
        metadata = msgspec.json.decode(await api.get(path), type=_AnnotatedObject).metadata
        values = {key: value or None for key, value in edit(metadata.annotations).items()}
        if not values:
            return
        patch = {"metadata": {"resourceVersion": metadata.resource_version, "annotations": values}}
        try:
            await api.send("PATCH", path, patch, MERGE)
        except ApiError as error:
            if error.code != HTTPStatus.CONFLICT or attempt == _CONFLICT_ATTEMPTS:
                raise
            await asyncio.sleep(_CONFLICT_BACKOFF.delay(attempt) * random.uniform(0.5, 1))
        else:
            return


async def watch_nodes_until(
    api: Api,
    view: ClusterView,
    chosen: Sequence[str],
    timeout: float,
    is_done: Callable[[ClusterView], bool],
) -> None:
    """Call `is_done` with the cluster at each change, until it returns true or the time runs out.

    The caches are filled afresh, so none shows an object older than what the caller has written.
    """
    changed = asyncio.Event()
    selectors = {"fieldSelector": f"metadata.name={chosen[0]}"} if len(chosen) == 1 else {}

    def wake(*_: object) -> None:
        changed.set()

    nodes = Informer(api, NODE.path(), node_record, wake, selectors)
    gpu_nodes = Informer(api, GPU_NODE.path(), decode_gpu_node, wake, selectors)
    policies = Informer(api, GPU_POLICY.path(), decode_policy, wake)
    profiles = Informer(api, GPU_PROFILE.path(), decode_profile, wake)

    def current_view() -> ClusterView:
        policy = policies.items.get(POLICY_NAME)
        rules = {name: profile.spec.gpus for name, profile in profiles.items.items()}
        return replace(
            view,
            nodes=nodes.items,
            gpu_nodes=gpu_nodes.items,
            catalog=replace(view.catalog, policy=policy.spec if policy else None, profiles=rules),
            policy_status=policy.status if policy else PolicyStatus(),
        )

    informers = (nodes, gpu_nodes, policies, profiles)
    await _watch_until(lambda: is_done(current_view()), informers, changed, timeout)


async def watch_policy_until(
    api: Api, timeout: float, is_done: Callable[[GPUPolicy | None], bool]
) -> None:
    """Call `is_done` with the policy at each change, until it returns true or the time runs out."""
    changed = asyncio.Event()
    informer = Informer(api, GPU_POLICY.path(), decode_policy, lambda *_: changed.set())
    await _watch_until(
        lambda: is_done(informer.items.get(POLICY_NAME)), [informer], changed, timeout
    )


async def _watch_until(
    is_done: Callable[[], bool],
    informers: Sequence[Informer[Any]],
    changed: asyncio.Event,
    timeout: float,
) -> None:
    tasks = [asyncio.create_task(informer.run()) for informer in informers]
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await asyncio.gather(*(informer.synced.wait() for informer in informers))
                while True:
                    changed.clear()
                    if is_done():
                        break
                    await asyncio.sleep(_REDRAW_INTERVAL)
                    await changed.wait()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def describe_error(error: ApiError) -> str:
    """Say why a request to the cluster failed, and what to do next."""
    match error.code:
        case HTTPStatus.UNAUTHORIZED:
            return (
                "the cluster rejects your credentials, which may have expired; "
                "sign in again or renew the kubeconfig, and check with `kubectl auth whoami`"
            )
        case HTTPStatus.FORBIDDEN:
            return (
                f"{error}; ask the cluster's administrator for that right, or use another context"
            )
        case HTTPStatus.NOT_FOUND:
            return (
                "gpusteward is not installed in this cluster; "
                "install its chart, or check `kubectl config current-context`"
            )
        case code if code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return f"the API server answers {code}: {error}; try again later"
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return _describe_certificate_error(cause)
    if any(isinstance(cause, httpx2.ReadTimeout) for cause in causes):
        return f"{error}; try again, or give a longer --request-timeout"
    if any(isinstance(cause, httpx2.HTTPError | OSError) for cause in causes):
        return (
            f"{error}; check that the cluster is up, that any VPN or proxy to it works, "
            "and that `kubectl config current-context` is the one you mean"
        )
    return str(error)


def _describe_certificate_error(error: ssl.SSLCertVerificationError) -> str:
    advice = "fetch the cluster's kubeconfig again, or give --certificate-authority"
    if error.verify_code in _X509_WRONG_NAME:
        advice = "give --tls-server-name a name that the certificate has"
    elif error.verify_code in _X509_OUT_OF_DATE:
        advice = "check this machine's clock, or have the certificate renewed"
    return f"the server's certificate is not trusted: {error.verify_message.rstrip('.')}; {advice}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
