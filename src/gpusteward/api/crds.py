"""Builds the CustomResourceDefinitions of GPUPolicy, GPUProfile and GPUNode."""

from typing import Annotated

from gpusteward.api.conditions import GPU_DEGRADED, HALTED, SETTLED
from gpusteward.api.meta import CEL_RULES, GROUP, VERSION, schema
from gpusteward.api.node import GPUNode, NodeSpec, NodeStatus
from gpusteward.api.placeholders import VendorLists
from gpusteward.api.policy import POLICY_NAME, PolicySpec
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile, ProfileSpec, ProfileStatus
from gpusteward.api.schema import Schema, structural


def crds(vendors: VendorLists) -> list[Schema]:
    """Return the three CRDs, as they are for these vendors."""
    return [_policy_crd(vendors), _profile_crd(vendors), _node_crd(vendors)]


def _policy_crd(vendors: VendorLists) -> Schema:
    spec = structural(PolicySpec, vendors, defaults=True)
    status = structural(PolicyStatus, vendors, defaults=False)
    # Helm and Flux take an object with no status for ready, and would not wait for the controller.
    status["default"] = {"observedGeneration": 0}
    columns = [
        _column("Ready", _condition_path("Ready")),
        _column("Nodes", ".status.nodes", "integer"),
        _column("Ready-Nodes", ".status.readyNodes", "integer"),
        _column("Settled", _condition_path(SETTLED)),
        _column("Halted", _condition_path(HALTED)),
    ]
    name_rule = {
        "rule": f"self.metadata.name == '{POLICY_NAME}'",
        "message": f"the GPUPolicy must be named {POLICY_NAME}",
    }
    return _crd(GPUPolicy, "gpupolicies", spec, status, columns, name_rule)


def _profile_crd(vendors: VendorLists) -> Schema:
    spec = structural(ProfileSpec, vendors, defaults=True)
    status = structural(ProfileStatus, vendors, defaults=False)
    columns = [
        _column("Nodes", ".status.nodes", "integer"),
        _column("Applied", ".status.appliedNodes", "integer"),
    ]
    name_rule = {
        "rule": "size(self.metadata.name) <= 63",
        "message": "the name must fit a label value: at most 63 characters",
    }
    return _crd(GPUProfile, "gpuprofiles", spec, status, columns, name_rule)


def _node_crd(vendors: VendorLists) -> Schema:
    # The spec is applied whole, so the controller also removes a field that somebody has added.
    atomic_spec = Annotated[NodeSpec, schema(**{"x-kubernetes-map-type": "atomic"})]
    spec = structural(atomic_spec, vendors, defaults=True)
    status = structural(NodeStatus, vendors, defaults=False)
    columns = [
        _column("State", ".status.state"),
        _column("Mode", ".status.mode"),
        _column("Usable", ".status.summary"),
        _column("Model", ".status.gpus[0].model"),
        _column("Degraded", _condition_path(GPU_DEGRADED)),
        _column("Message", _condition_path(SETTLED, "message"), wide=True),
    ]
    return _crd(GPUNode, "gpunodes", spec, status, columns)


def _crd(
    kind: type,
    plural: str,
    spec: Schema,
    status: Schema,
    columns: list[Schema],
    name_rule: Schema | None = None,
) -> Schema:
    root = {
        "type": "object",
        "description": kind.__doc__,
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": spec,
            "status": status,
        },
        **({CEL_RULES: [name_rule]} if name_rule else {}),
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
        "schema": {"openAPIV3Schema": root},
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


def _column(name: str, path: str, type: str = "string", *, wide: bool = False) -> Schema:
    """Return a column of `kubectl get`. A wide column shows only with `-o wide`."""
    return {"name": name, "type": type, "jsonPath": path} | ({"priority": 1} if wide else {})


def _condition_path(type: str, field: str = "status") -> str:
    return f'.status.conditions[?(@.type=="{type}")].{field}'
