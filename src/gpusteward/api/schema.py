"""Turns the typed models into the schemas that Kubernetes and Helm enforce."""

from typing import Annotated, Any

import msgspec

from gpusteward.api.conditions import GPU_DEGRADED, HALTED, SETTLED
from gpusteward.api.meta import GROUP, VERSION, schema
from gpusteward.api.node import GPUNode, NodeSpec, NodeStatus
from gpusteward.api.policy import POLICY_NAME, PolicySpec
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile, ProfileSpec, ProfileStatus

Schema = dict[str, Any]


def structural(model: Any, *, defaults: bool) -> Schema:
    """Return a schema with no references and no unions, which is all that a CRD may hold."""
    (root,), components = msgspec.json.schema_components([model], ref_template="{name}")

    def convert(given: Schema) -> Schema:
        node = dict(given)
        optional = {"type": "null"} in node.get("anyOf", ())
        if "anyOf" in node:
            node = _one_of([each for each in node.pop("anyOf") if each != {"type": "null"}]) | node
        if "$ref" in node:
            node = components[node.pop("$ref")] | node
        node.pop("title", None)
        if node.get("x-kubernetes-preserve-unknown-fields"):  # its fields go unchecked
            node.pop("properties", None)
        if "enum" in node:
            node |= {"type": "string", "enum": [each for each in node["enum"] if each is not None]}
        if not node.get("required"):
            node.pop("required", None)
        # An empty struct is a default worth having: the server then fills in its fields.
        empty: tuple[Any, ...] = (None, "", [], (), None if "properties" in node else {})
        if not defaults or node.get("default") in empty:
            node.pop("default", None)
        if "properties" in node:
            node["properties"] = {key: convert(each) for key, each in node["properties"].items()}
            if defaults and "required" not in node and not optional:
                node["default"] = {}  # so that the defaults inside apply
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = convert(node[key])
        return node

    return convert(root)


def _one_of(choices: list[Schema]) -> Schema:
    if all("enum" in each for each in choices):
        return {"enum": [value for each in choices for value in each["enum"]]}
    if choices == [{"type": "integer"}, {"type": "string"}]:
        return {"x-kubernetes-int-or-string": True}
    (only,) = choices
    return only


def _column(name: str, path: str, type: str = "string", *, wide: bool = False) -> Schema:
    return {"name": name, "type": type, "jsonPath": path} | ({"priority": 1} if wide else {})


def _condition(type: str, field: str = "status") -> str:
    return f'.status.conditions[?(@.type=="{type}")].{field}'


def _crd(
    kind: type, plural: str, spec: Any, status: type, columns: list[Schema], **extra: Any
) -> Schema:
    root = {
        "type": "object",
        "description": kind.__doc__,
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": structural(spec, defaults=True),
            "status": structural(status, defaults=False),
        },
    }
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            *columns,
            _column("Age", ".metadata.creationTimestamp", "date"),
        ],
        "schema": {"openAPIV3Schema": root | extra},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": {
                "kind": kind.__name__,
                "plural": plural,
                "singular": kind.__name__.lower(),
                "categories": ["gpusteward"],
            },
            "versions": [version],
        },
    }


def crds() -> list[Schema]:
    only_default = {
        "rule": f"self.metadata.name == '{POLICY_NAME}'",
        "message": f"the GPUPolicy must be named {POLICY_NAME}",
    }
    policy_columns = [
        _column("Ready", _condition("Ready")),
        _column("Nodes", ".status.nodes", "integer"),
        _column("Ready-Nodes", ".status.readyNodes", "integer"),
        _column("Settled", _condition(SETTLED)),
        _column("Halted", _condition(HALTED)),
    ]
    node_columns = [
        _column("State", ".status.state"),
        _column("Mode", ".status.mode"),
        _column("Usable", ".status.summary"),
        _column("Model", ".status.gpus[0].model"),
        _column("Degraded", _condition(GPU_DEGRADED)),
        _column("Message", _condition(SETTLED, "message"), wide=True),
    ]
    profile_columns = [
        _column("Nodes", ".status.nodes", "integer"),
        _column("Applied", ".status.appliedNodes", "integer"),
    ]
    fits_label = {
        "rule": "size(self.metadata.name) <= 63",
        "message": "the name must fit a label value: at most 63 characters",
    }
    validations = {"x-kubernetes-validations": [only_default]}
    naming = {"x-kubernetes-validations": [fits_label]}
    # Applied whole, so that the controller also removes a field that somebody else has added.
    whole_spec = Annotated[NodeSpec, schema(**{"x-kubernetes-map-type": "atomic"})]
    policy = _crd(GPUPolicy, "gpupolicies", PolicySpec, PolicyStatus, policy_columns, **validations)
    # Helm and Flux take an object with no status for ready, and would not wait for the controller.
    fields = policy["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    fields["status"]["default"] = {"observedGeneration": 0}
    return [
        policy,
        _crd(GPUProfile, "gpuprofiles", ProfileSpec, ProfileStatus, profile_columns, **naming),
        _crd(GPUNode, "gpunodes", whole_spec, NodeStatus, node_columns),
    ]


def closed(node: Schema) -> Schema:
    """Return plain JSON Schema that refuses unknown keys, which Helm would drop in silence."""
    plain = {key: value for key, value in node.items() if not key.startswith("x-")}
    if "properties" in plain:
        plain["properties"] = {key: closed(each) for key, each in plain["properties"].items()}
        plain["additionalProperties"] = False
    for key in ("items", "additionalProperties"):
        if isinstance(plain.get(key), dict):
            plain[key] = closed(plain[key])
    return plain
