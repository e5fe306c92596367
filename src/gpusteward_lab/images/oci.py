"""Layers, and the OCI archive that containerd imports. The same files give the same digests."""

import hashlib
import io
import json
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from gpusteward_lab.tools.cache import Cache

_MEDIA = "application/vnd.oci.image"


@dataclass(frozen=True)
class Image:
    """An image's name, layers and configuration."""

    name: str
    layers: Sequence[Path]  # tar files, each named after its hash
    entrypoint: Sequence[str] = ()
    command: Sequence[str] = ()
    env: Sequence[str] = ()
    user: str = ""


def layer(cache: Cache, name: str, key: str, fill: Callable[[Path], object]) -> Path:
    """Return the layer of what `fill` puts into an empty root, from the cache if it is there."""

    def build(folder: Path) -> None:
        with TemporaryDirectory(dir=folder) as root:
            fill(Path(root))
            with tarfile.open(folder / "draft", "w", format=tarfile.GNU_FORMAT) as archive:
                for entry in sorted(Path(root).iterdir()):
                    archive.add(entry, entry.name, filter=_normalise)
        with (folder / "draft").open("rb") as draft:
            (folder / "draft").rename(
                folder / f"{hashlib.file_digest(draft, 'sha256').hexdigest()}.tar"
            )

    return next(cache.folder(f"layer-{name}", key, build).glob("*.tar"))


def _normalise(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Make an entry root's and readable by all, whoever built it and with whatever umask."""
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    if entry.name == "tmp":
        entry.mode = 0o1777
    else:
        entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def write_archive(images: Sequence[Image], architecture: str, path: Path) -> None:
    """Write images as one tar file in the OCI image layout."""
    documents: dict[str, bytes] = {}

    def store(kind: str, document: object) -> dict[str, object]:
        content = json.dumps(document).encode()
        digest = hashlib.sha256(content).hexdigest()
        documents[f"blobs/sha256/{digest}"] = content
        return _descriptor(f"{kind}.v1+json", digest, len(content))

    manifests = []
    for image in images:
        config = {
            "architecture": architecture,
            "os": "linux",
            "config": {
                "Entrypoint": image.entrypoint,
                "Cmd": image.command,
                "User": image.user,
                "Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", *image.env],
            },
            "rootfs": {
                "type": "layers",
                "diff_ids": [f"sha256:{tar.stem}" for tar in image.layers],
            },
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_MEDIA}.manifest.v1+json",
            "config": store("config", config),
            "layers": [
                _descriptor("layer.v1.tar", tar.stem, tar.stat().st_size) for tar in image.layers
            ],
        }
        named = {"annotations": {"io.containerd.image.name": image.name}}
        manifests.append(store("manifest", manifest) | named)
    documents["index.json"] = json.dumps({"schemaVersion": 2, "manifests": manifests}).encode()
    documents["oci-layout"] = b'{"imageLayoutVersion": "1.0.0"}'

    draft = path.with_suffix(".draft")
    with tarfile.open(draft, "w") as archive:
        for name, content in documents.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for file in sorted({file for image in images for file in image.layers}):
            archive.add(file, f"blobs/sha256/{file.stem}")
    draft.rename(path)


def _descriptor(kind: str, digest: str, size: int) -> dict[str, object]:
    return {"mediaType": f"{_MEDIA}.{kind}", "digest": f"sha256:{digest}", "size": size}
