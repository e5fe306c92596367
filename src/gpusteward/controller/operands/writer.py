"""Writes the operands' DaemonSets and ConfigMaps, and only when they differ from what is wanted."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from http import HTTPStatus

import msgspec

from gpusteward.api.labels import DEPLOY_PREFIX
from gpusteward.controller.cache.config_maps import ConfigMapRecord
from gpusteward.controller.cache.operands import DaemonSetRecord, daemon_set_record, use_of
from gpusteward.controller.operands import node_affinity
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.kinds import CONFIG_MAP, DAEMON_SET, DEPLOYMENT, Kind
from gpusteward.kube.pods import evict
from gpusteward.vendors.common.pod_templates import Object, object_name, selector_labels

log = logging.getLogger(__name__)

CONTROLLER = object_name("controller")

# What `kubectl rollout restart` adds to a template. It is a request, so it is not undone.
_RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"
_JSON_PATCH = "application/json-patch+json"
_STRICT = {"fieldValidation": "Strict"}  # or a misspelt field in a template would just be dropped


class OperandWriter:
    """Makes the API requests of the OperandReconciler, in gpusteward's namespace."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        # What was sent, and what the server made of it. Its defaults rule out a plain comparison.
        self._written: dict[str, tuple[Object, DaemonSetRecord]] = {}

    async def write_daemon_set(self, desired: Object, existing: DaemonSetRecord | None) -> None:
        """Create or update a DaemonSet, unless it is still as this writer has left it."""
        name = desired["metadata"]["name"]
        if self._written.get(name) == (desired, existing):
            return
        body = copy.deepcopy(desired)
        use = use_of(body["metadata"]["annotations"])
        owner = await self._owner_reference()
        # What the controller owns goes with it, and GPU pods must outlive an uninstall.
        body["metadata"]["ownerReferences"] = [] if use and use.is_needed_by_pods else [owner]
        if existing is None:
            path = DAEMON_SET.path(namespace=self._namespace)
            response = await self._api.send("POST", path, body, params=_STRICT)
        else:
            path, patch = DAEMON_SET.path(name, self._namespace), _json_patch(body, existing)
            response = await self._api.send("PATCH", path, patch, _JSON_PATCH, _STRICT)
        stored = daemon_set_record(response)
        self._written[name] = desired, stored
        if stored != existing:
            log.info("wrote DaemonSet %s", name)

    async def add_keep_label_affinity(self, daemon_set: DaemonSetRecord) -> None:
        """Make a DaemonSet of the first release match the keep label too, and restart no pod."""
        assert daemon_set.use
        name, pod = daemon_set.use.name, daemon_set.spec.template.spec
        scheduling = {
            "nodeSelector": {DEPLOY_PREFIX + name: None},
            "affinity": node_affinity.deployed_or_kept(pod.affinity, name),
        }
        strategy = {"type": "OnDelete", "rollingUpdate": None}
        spec = {"updateStrategy": strategy, "template": {"spec": scheduling}}
        await self._merge(daemon_set, {"spec": spec})

    async def annotate(self, daemon_set: DaemonSetRecord, key: str, value: str) -> None:
        await self._merge(daemon_set, {"metadata": {"annotations": {key: value}}})

    async def delete_daemon_set(self, daemon_set: DaemonSetRecord) -> None:
        metadata = daemon_set.metadata
        self._written.pop(metadata.name, None)
        if not metadata.deletion_timestamp:
            await self._delete(DAEMON_SET, metadata.name, metadata.uid)

    async def copy_config_map(
        self, source: ConfigMapRecord, name: str, owner: DaemonSetRecord
    ) -> None:
        """Create a copy that cannot be edited, and that is deleted with the DaemonSet."""
        reference = {**DAEMON_SET.header, "name": owner.metadata.name, "uid": owner.metadata.uid}
        body = {
            **CONFIG_MAP.header,
            "metadata": {"name": name, "ownerReferences": [reference]},
            "immutable": True,
            "data": {key: text for key, text in source.data.items() if key not in source.binary},
            "binaryData": source.binary,
        }
        with _ignoring_races():  # it may exist, with the cache yet to show it
            await self._api.send("POST", CONFIG_MAP.path(namespace=self._namespace), body)

    async def write_default_config(
        self, operand: str, name: str, data: dict[str, str], existing: ConfigMapRecord | None
    ) -> None:
        """Create or restore the ConfigMap that an operand reads if the policy names none."""
        if existing and _belongs_to(existing, operand) and data.items() <= existing.data.items():
            return
        metadata = {
            "name": name,
            "labels": selector_labels(operand),
            "ownerReferences": [await self._owner_reference()],
        }
        body = {**CONFIG_MAP.header, "metadata": metadata, "data": data}
        await self._api.apply(CONFIG_MAP.path(name, self._namespace), body)

    async def delete_default_config(
        self, operand: str, name: str, existing: ConfigMapRecord | None
    ) -> None:
        """Delete what `write_default_config` has made, but not a user's ConfigMap of that name."""
        if existing and _belongs_to(existing, operand):
            await self._delete(CONFIG_MAP, name, existing.uid)

    async def evict_outdated_pod(self, key: str, uid: str) -> None:
        with _ignoring_races():
            await evict(self._api, key, uid)
            name = key.partition("/")[2]
            log.info("replaced pod %s, which never started and whose settings have changed", name)

    async def _merge(self, daemon_set: DaemonSetRecord, body: Object) -> None:
        path = DAEMON_SET.path(daemon_set.metadata.name, self._namespace)
        await self._api.send("PATCH", path, body, MERGE)

    async def _delete(self, kind: Kind, name: str, uid: str) -> None:
        options = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        with _ignoring_races():
            await self._api.send("DELETE", kind.path(name, self._namespace), options)
            log.info("removed %s %s", kind.name, name)

    async def _owner_reference(self) -> Object:
        """Return a reference to the controller's Deployment."""
        try:
            response = await self._api.get(DEPLOYMENT.path(CONTROLLER, self._namespace))
        except ApiError as error:
            if error.raced:  # but here it is no race that a second try would win
                raise ApiError(HTTPStatus.FAILED_DEPENDENCY, str(error)) from error
            raise
        uid = msgspec.json.decode(response)["metadata"]["uid"]
        return {**DEPLOYMENT.header, "name": CONTROLLER, "uid": uid}


def _json_patch(body: Object, existing: DaemonSetRecord) -> list[Object]:
    """Return a patch that replaces the whole spec. An apply would leave others' added fields."""
    if restarted := existing.pod_annotations.get(_RESTARTED_AT):
        body["spec"]["template"]["metadata"]["annotations"][_RESTARTED_AT] = restarted
    metadata = body["metadata"]
    values = {
        "/spec": body["spec"],
        "/metadata/ownerReferences": metadata["ownerReferences"],
        # Other tools keep notes here, and would only write them again.
        "/metadata/labels": existing.metadata.labels | metadata["labels"],
    }
    if not existing.metadata.annotations:
        values["/metadata/annotations"] = {}
    # One by one, so as not to undo a build's proof that the cache does not show yet.
    for key, value in metadata["annotations"].items():
        values[f"/metadata/annotations/{key.replace('/', '~1')}"] = value
    return [{"op": "add", "path": path, "value": value} for path, value in values.items()]


def _belongs_to(config_map: ConfigMapRecord, operand: str) -> bool:
    return selector_labels(operand).items() <= config_map.labels.items()


@contextlib.contextmanager
def _ignoring_races() -> Iterator[None]:
    """Ignore an object that is gone, exists already, or has been replaced."""
    try:
        yield
    except ApiError as error:
        if not error.raced:
            raise
