"""Writes the keeper's objects, and only when they differ from what is wanted."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from http import HTTPStatus

import msgspec

from gpusteward.api import names, operand
from gpusteward.controller.cache import operands
from gpusteward.controller.operands import node_affinity, vgpu_boards
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.kinds import CONFIG_MAP, DAEMON_SET, DEPLOYMENT, Kind
from gpusteward.kube.pods import evict
from gpusteward.vendors.common.pod_templates import Object, object_name, selector_labels

log = logging.getLogger(__name__)

CONTROLLER = object_name("controller")

_JSON_PATCH = "application/json-patch+json"
_STRICT = {"fieldValidation": "Strict"}  # or a misspelt field in a template would just be dropped
_CONFIG_LABELS = selector_labels(operand.VGPU_DEVICE_MANAGER)


class Writer:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        # What was sent, and what the server made of it. Its defaults rule out a plain comparison.
        self._written: dict[str, tuple[Object, operands.DaemonSetRecord]] = {}

    async def keep_daemon_set(self, wanted: Object, found: operands.DaemonSetRecord | None) -> None:
        name = wanted["metadata"]["name"]
        if self._written.get(name) == (wanted, found):
            return
        body = copy.deepcopy(wanted)
        use = operands.use_of(body["metadata"]["annotations"])
        owner = await self._owner()
        body["metadata"]["ownerReferences"] = [] if use and use.carries_pods else [owner]
        if found is None:
            path = DAEMON_SET.path(namespace=self._namespace)
            answer = await self._api.send("POST", path, body, params=_STRICT)
        else:
            path = DAEMON_SET.path(name, self._namespace)
            answer = await self._api.send("PATCH", path, _patch(body, found), _JSON_PATCH, _STRICT)
        made = operands.daemon_set(answer)
        self._written[name] = wanted, made
        if made != found:
            log.info("wrote DaemonSet %s", name)

    async def adopt(self, found: operands.DaemonSetRecord, notes: Object, affinity: Object) -> None:
        spec = {"template": {"spec": {"affinity": affinity}}}
        await self._merge(found, {"metadata": {"annotations": notes}, "spec": spec})
        log.info("took over DaemonSet %s with its pods", found.metadata.name)

    async def disown(self, found: operands.DaemonSetRecord) -> None:
        if found.metadata.owner_references and found.use and found.use.carries_pods:
            await self._merge(found, {"metadata": {"ownerReferences": None}})

    async def follow_keep_label(self, found: operands.DaemonSetRecord) -> None:
        """Widen an earlier release's DaemonSet to the keep label, and restart none of its pods."""
        assert found.use
        name, pod = found.use.name, found.spec.template.spec
        nodes = {
            "nodeSelector": {names.DEPLOY_PREFIX + name: None},
            "affinity": node_affinity.deployed_or_kept(pod.affinity, name),
        }
        strategy = {"type": "OnDelete", "rollingUpdate": None}
        await self._merge(
            found, {"spec": {"updateStrategy": strategy, "template": {"spec": nodes}}}
        )

    async def copy_config(
        self, source: operands.ConfigMapRecord, name: str, owner: operands.DaemonSetRecord
    ) -> None:
        """Make a ConfigMap that cannot be edited, and that goes with the DaemonSet."""
        reference = {**DAEMON_SET.header, "name": owner.metadata.name, "uid": owner.metadata.uid}
        body = {
            **CONFIG_MAP.header,
            "metadata": {"name": name, "ownerReferences": [reference]},
            "immutable": True,
            "data": {key: text for key, text in source.data.items() if key not in source.binary},
            "binaryData": source.binary,
        }
        with _unless_gone():  # or it exists, and the cache has yet to show it
            await self._api.send("POST", CONFIG_MAP.path(namespace=self._namespace), body)

    async def annotate(self, found: operands.DaemonSetRecord, key: str, value: str) -> None:
        await self._merge(found, {"metadata": {"annotations": {key: value}}})

    async def _merge(self, found: operands.DaemonSetRecord, body: Object) -> None:
        path = DAEMON_SET.path(found.metadata.name, self._namespace)
        await self._api.send("PATCH", path, body, MERGE)

    async def remove_daemon_set(self, found: operands.DaemonSetRecord) -> None:
        name = found.metadata.name
        self._written.pop(name, None)
        if not found.metadata.deletion_timestamp:
            await self._delete(DAEMON_SET, name, found.metadata.uid)

    async def keep_vgpu_config(self, found: operands.ConfigMapRecord | None) -> None:
        key, text = vgpu_boards.CONFIG_KEY, vgpu_boards.default_config()
        if found and _is_ours(found) and found.data.get(key) == text:
            return
        metadata = {
            "name": vgpu_boards.CONFIG_MAP,
            "labels": _CONFIG_LABELS,
            "ownerReferences": [await self._owner()],
        }
        body = {**CONFIG_MAP.header, "metadata": metadata, "data": {key: text}}
        await self._api.apply(CONFIG_MAP.path(vgpu_boards.CONFIG_MAP, self._namespace), body)

    async def remove_vgpu_config(self, found: operands.ConfigMapRecord | None) -> None:
        if found and _is_ours(found):
            await self._delete(CONFIG_MAP, vgpu_boards.CONFIG_MAP, found.uid)

    async def evict(self, name: str, uid: str) -> None:
        with _unless_gone():
            await evict(self._api, f"{self._namespace}/{name}", uid)
            log.info("replaced pod %s, which never started and whose settings have changed", name)

    async def _delete(self, kind: Kind, name: str, uid: str) -> None:
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        with _unless_gone():
            await self._api.send("DELETE", kind.path(name, self._namespace), options)
            log.info("removed %s %s", kind.name, name)

    async def _owner(self) -> Object:
        """The controller's Deployment. What it owns goes with it, so it owns no driver."""
        try:
            answer = await self._api.get(DEPLOYMENT.path(CONTROLLER, self._namespace))
        except ApiError as error:
            if error.raced:  # but here it is no race that a second try would win
                raise ApiError(HTTPStatus.FAILED_DEPENDENCY, str(error)) from error
            raise
        uid = msgspec.json.decode(answer)["metadata"]["uid"]
        return {**DEPLOYMENT.header, "name": CONTROLLER, "uid": uid}


def _patch(body: Object, found: operands.DaemonSetRecord) -> list[Object]:
    """Replace the whole spec: applying it would leave the fields that somebody else has added."""
    if restarted := found.pod_annotations.get(operands.RESTARTED_AT):
        body["spec"]["template"]["metadata"]["annotations"][operands.RESTARTED_AT] = restarted
    metadata = body["metadata"]
    values = {
        "/spec": body["spec"],
        "/metadata/ownerReferences": metadata["ownerReferences"],
        # Other tools keep notes here, and would only write them again.
        "/metadata/labels": found.metadata.labels | metadata["labels"],
    }
    if not found.metadata.annotations:
        values["/metadata/annotations"] = {}
    # One by one, so as not to undo a build's proof that the cache does not show yet.
    for key, value in metadata["annotations"].items():
        values[f"/metadata/annotations/{key.replace('/', '~1')}"] = value
    return [{"op": "add", "path": path, "value": value} for path, value in values.items()]


def _is_ours(found: operands.ConfigMapRecord) -> bool:
    return _CONFIG_LABELS.items() <= found.labels.items()


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if not error.raced:
            raise
