"""Writes the device metadata files (KEP 5304), from which KubeVirt learns a device's address.

Each request of a claim that has devices for VMs gets one file, and a CDI spec that mounts it.
"""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpusteward.agent.checkpoint import Claim
from gpusteward.agent.devices import files
from gpusteward.agent.devices.files import RegularFile
from gpusteward.agent.dra.devices import AllocatableDevice
from gpusteward.agent.dra.slices import Json, address_attributes
from gpusteward.api.resources import DRA_DRIVER
from gpusteward.host import selinux

_CDI_KIND = f"{DRA_DRIVER}/metadata"
_SPEC_PREFIX = f"{DRA_DRIVER}-metadata-"
_STANDARD_FOLDER = "/var/run/kubernetes.io/dra-device-attributes"
_KUBEVIRT_1_8_FOLDER = "/var/run/dra-device-attributes"  # up to 1.8.2


def metadata_device(claim: Claim, request: str) -> str:
    """Return the CDI device that mounts a request's file."""
    return f"{_CDI_KIND}={_file_stem(claim, request)}"


@dataclass(frozen=True)
class MetadataFiles:
    """Keeps the metadata files and their CDI specs in step with the prepared claims."""

    folder: Path  # has the same path on the node
    cdi_dir: Path

    def sync(
        self, claims: Mapping[str, Claim], allocatables: Mapping[str, AllocatableDevice]
    ) -> str:
        """Write the files of these claims, given by UID, and remove all others. Return any error.

        A claim keeps the files that it has while they cannot be worked out, as when its device
        is away or only the kubelet has told of it.
        """
        paths = [*self.folder.glob("*.json"), *self.cdi_dir.glob(f"{_SPEC_PREFIX}*.json")]
        owners = tuple(_file_stem(claim, "") for claim in claims.values())
        stale = (p for p in paths if not p.name.removeprefix(_SPEC_PREFIX).startswith(owners))
        wanted = dict.fromkeys(stale, b"")
        for uid, claim in claims.items():
            for request, devices in _vm_requests(claim, allocatables):
                name = _file_stem(claim, request)
                file = self.folder / f"{name}.json"
                wanted[file] = _metadata_json(uid, claim, request, devices)
                wanted[self.cdi_dir / f"{_SPEC_PREFIX}{name}.json"] = _cdi_spec(
                    claim, request, file
                )
        on_disk = files.contents(paths)
        writes = (RegularFile(path, content) for path, content in wanted.items())
        return self._write([write for write in writes if write not in on_disk])

    def _write(self, writes: Collection[RegularFile]) -> str:
        try:
            if any(write.content for write in writes):
                selinux.share_folder(self.folder)
        except OSError as error:
            return f"cannot write {self.folder}: {error.strerror}"
        return files.write(writes).get(RegularFile, "")


def _file_stem(claim: Claim, request: str) -> str:
    """Return the name of a request's file and of its CDI device, from a hash of the claim's name.

    The kubelet does not report a claim's UID, and its namespace and name can be too long.
    """
    return f"{hashlib.sha256(claim.key.encode()).hexdigest()[:24]}-{request}"


def _vm_requests(
    claim: Claim, allocatables: Mapping[str, AllocatableDevice]
) -> Iterator[tuple[str, list[AllocatableDevice]]]:
    """Yield each request of a claim that has a device for a VM, once all its devices are known."""
    for request in sorted({given.request for given in claim.devices if given.request}):
        devices = [
            allocatables.get(given.name) for given in claim.devices if given.request == request
        ]
        if all(devices) and any(device and device.is_for_vm for device in devices):
            yield request, list(filter(None, devices))


def _metadata_json(
    uid: str, claim: Claim, request: str, allocatables: Iterable[AllocatableDevice]
) -> bytes:
    """Return a request's file, as one JSON object.

    The format allows an object for each API version, but KubeVirt 1.8 reads only one.
    """
    namespace, _, name = claim.key.partition("/")
    content = {
        "apiVersion": "metadata.resource.k8s.io/v1alpha1",
        "kind": "DeviceMetadata",
        "metadata": {"name": name, "namespace": namespace, "uid": uid, "generation": 1},
        **({"podClaimName": claim.pod_claim_name} if claim.pod_claim_name else {}),
        "requests": [{"name": request, "devices": list(map(_device_json, allocatables))}],
    }
    return msgspec.json.encode(content)


def _device_json(allocatable: AllocatableDevice) -> Json:
    addresses = address_attributes(allocatable).items()
    attributes = {name: {"string": address} for name, address in addresses if address}
    return {
        "driver": DRA_DRIVER,
        "pool": allocatable.pool,
        "name": allocatable.name,
        "attributes": attributes,
    }


def _cdi_spec(claim: Claim, request: str, file: Path) -> bytes:
    """Return the CDI spec that mounts a request's file wherever a KubeVirt looks for it."""
    claim_name = claim.key.partition("/")[2]
    standard = f"resourceclaims/{claim_name}"
    if claim.pod_claim_name:
        standard = f"resourceclaimtemplates/{claim.pod_claim_name}"
    mounts = [
        {
            "containerPath": f"{folder}/{request}/{DRA_DRIVER}-metadata.json",
            "hostPath": str(file),
            "options": ["ro", "nosuid", "nodev", "bind"],
        }
        for folder in (f"{_STANDARD_FOLDER}/{standard}", f"{_KUBEVIRT_1_8_FOLDER}/{claim_name}")
    ]
    device = {"name": _file_stem(claim, request), "containerEdits": {"mounts": mounts}}
    return msgspec.json.encode({"cdiVersion": "0.5.0", "kind": _CDI_KIND, "devices": [device]})
