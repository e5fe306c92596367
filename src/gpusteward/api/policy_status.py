"""The GPUPolicy object: the settings, and how far the cluster has come with them."""

from typing import Annotated

from gpusteward.api.conditions import Conditions
from gpusteward.api.meta import AnnotatedMetadata, Model, doc
from gpusteward.api.policy import PolicySpec
from gpusteward.api.rollout import Halt, Trial


class PolicyStatus(Model, frozen=True, omit_defaults=False):
    """How far the cluster has come."""

    observed_generation: Annotated[int, doc("The generation that this status answers.")] = 0
    nodes: Annotated[int, doc("Nodes that have GPUs, or have not been looked at yet.")] = 0
    ready_nodes: Annotated[int, doc("Of those, the ones with GPUReady true.")] = 0
    trials: Annotated[tuple[Trial, ...], doc("What is being tried on a canary.")] = ()
    halts: Annotated[tuple[Halt, ...], doc("What has harmed its canary.")] = ()
    proven_revisions: Annotated[
        tuple[str, ...], doc("The keys of the latest revisions that need no canary.")
    ] = ()
    conditions: Conditions = ()


class GPUPolicy(Model, frozen=True):
    """The cluster's GPU settings. There is one, named default."""

    metadata: AnnotatedMetadata
    spec: PolicySpec = PolicySpec()
    status: PolicyStatus = PolicyStatus()
