"""The parts that Kubernetes' own objects have in common, as far as the controller reads them."""

import msgspec

from gpusteward.api.meta import Metadata, Model

Json = bytes | msgspec.Raw


class _FieldManager(Model, frozen=True):
    manager: str = ""
    operation: str = ""
    fields_v1: msgspec.Raw = msgspec.Raw(b"{}")


class OwnerReference(Model, frozen=True):
    """An entry of `metadata.ownerReferences`."""

    uid: str
    controller: bool = False


class ObjectMeta(Metadata, frozen=True):
    """The metadata of a Node or a pod."""

    labels: dict[str, str] = msgspec.field(default_factory=dict)
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    owner_references: tuple[OwnerReference, ...] = ()
    managed_fields: tuple[_FieldManager, ...] = ()
    deletion_timestamp: str = ""


class AnyCondition(Model, frozen=True):
    """A condition as anybody may write it, even with a status that `Condition` would refuse."""

    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None
