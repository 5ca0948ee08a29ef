"""OCI layouts for tests, made from nothing."""

import gzip
import hashlib
import io
import json
import tarfile

OCI = "application/vnd.oci.image"


def blob(layout, kind, content):
    content = content if isinstance(content, bytes) else json.dumps(content).encode()
    digest = hashlib.sha256(content).hexdigest()
    (layout / "blobs/sha256").mkdir(parents=True, exist_ok=True)
    (layout / "blobs/sha256" / digest).write_bytes(content)
    return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}


def image(layout, *layers, env=()):
    """Its descriptor. Each layer maps a name to a file's bytes, a link's target or a directory's mode."""
    archives = [_archive(layer) for layer in layers]
    ids = [f"sha256:{hashlib.sha256(archive).hexdigest()}" for archive in archives]
    config = {"os": "linux", "architecture": "amd64", "config": {"Env": list(env)}}
    manifest = {
        "schemaVersion": 2,
        "config": blob(layout, "config.v1+json", config | {"rootfs": {"type": "layers", "diff_ids": ids}}),
        "layers": [blob(layout, "layer.v1.tar+gzip", gzip.compress(archive, 1)) for archive in archives],
    }
    descriptor = blob(layout, "manifest.v1+json", manifest)
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [descriptor]}))
    return descriptor


def _archive(layer):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, value in layer.items():
            entry = tarfile.TarInfo(name)
            if isinstance(value, bytes):
                entry.size, entry.mode = len(value), 0o755
            elif isinstance(value, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, value
            else:
                entry.type, entry.mode = tarfile.DIRTYPE, value
            archive.addfile(entry, io.BytesIO(value) if entry.size else None)
    return packed.getvalue()
