"""Where each kind that gpusteward touches lives in the API."""

from typing import NamedTuple

from gpusteward.api.meta import API_VERSION


class Kind(NamedTuple):
    """A kind of object, with what its URLs are made of."""

    api_version: str
    name: str
    plural: str

    def path(self, name: str = "", namespace: str = "", subresource: str = "") -> str:
        """Return the URL path of an object, or with no name of the collection."""
        base = "apis" if "/" in self.api_version else "api"
        scope = namespace and f"namespaces/{namespace}"
        parts = (base, self.api_version, scope, self.plural, name, subresource)
        return "/" + "/".join(part for part in parts if part)

    @property
    def header(self) -> dict[str, str]:
        """The fields that every object of this kind begins with."""
        return {"apiVersion": self.api_version, "kind": self.name}


NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
EVENT = Kind("v1", "Event", "events")
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
CRD = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
RESOURCE_SLICE = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
RESOURCE_CLAIM = Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
GPU_POLICY = Kind(API_VERSION, "GPUPolicy", "gpupolicies")
GPU_PROFILE = Kind(API_VERSION, "GPUProfile", "gpuprofiles")
GPU_NODE = Kind(API_VERSION, "GPUNode", "gpunodes")
