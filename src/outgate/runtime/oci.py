"""Parses OCI image references, and unpacks each image once into the state directory.

Only a digest pins an image's content, so a reference without one is refused. This module checks a layout's
manifest against the digest, skopeo checks a registry's, and umoci checks the rest.

An image enters the cache by one rename, so a cached image is always complete. Unpacking is rootless even for
root, so an image cannot put a device, or another user's file, on the host.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.base.yaml import shown
from outgate.runtime.files.safe_paths import opened
from outgate.runtime.spec import CannotStart

DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_WORD = r"[a-z0-9]+(?:[._-]+[a-z0-9]+)*"
_REPOSITORY = re.compile(rf"((?:{_WORD}:[0-9]+/)?{_WORD}(?:/{_WORD})*)(?::\w[\w.-]*)?", re.ASCII)


class Reference(NamedTuple):
    source: Path | str  # a layout's directory, or a repository in a registry
    digest: str

    def __str__(self) -> str:
        return f"{'oci:' if isinstance(self.source, Path) else 'docker://'}{self.source}@{self.digest}"


def parse_reference(text: str, base: Path) -> Reference:
    """Parse an image reference. A relative path starts at `base`. Raises ValueError with cause and fix."""
    name, _, digest = text.rpartition("@")
    if not name or not DIGEST.fullmatch(digest := digest.lower()):
        raise ValueError("it is not pinned by digest; write NAME@sha256: and 64 hexadecimal digits")
    if not name.isprintable():
        raise ValueError("it has a control or invisible character; remove it")
    if name.startswith(("oci:", "/", ".")) or os.path.isfile(base / name / "oci-layout"):
        return Reference(base / name.removeprefix("oci:"), digest)
    if repository := _REPOSITORY.fullmatch(name.removeprefix("docker://")):
        return Reference(repository[1], digest)
    raise ValueError("it names no image; write registry.example.com/name@sha256:... or oci:DIR@sha256:...")


_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_MAX_DOCUMENT = 4 << 20
_MAX_NESTING = 4
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_TAG = "image"


def unpack_image(reference: str, state: StateDir) -> Path:
    """Unpack the image unless it is cached, and return its root directory."""
    try:
        image = parse_reference(reference, Path.cwd())
    except ValueError as error:
        raise OutgateError(f"The image cannot be {shown(reference)}, as {error}.") from None
    state.prepare()
    cache = state.path.resolve() / "images"
    home = cache / image.digest.replace(":", "-")  # umoci takes a colon as the start of a tag
    try:
        cache.mkdir(mode=0o700, exist_ok=True)
        for abandoned in cache.glob("*.partial"):
            with suppress(OSError), _locked(abandoned, fcntl.LOCK_NB):
                _remove(abandoned)
        if not home.is_dir():
            with _locked(home) as lock:
                if not home.is_dir():
                    _unpack(image, home, lock)
    except OSError as error:
        raise CannotStart(
            f"The image cannot be kept in {cache} ({error.strerror}); free some space or change --state-dir."
        ) from None
    return home / "rootfs"


def image_env(root: Path) -> dict[str, str]:
    """Return the environment variables of the image that `unpack_image` put at `root`."""
    entries = json.loads((root.parent / "env.json").read_bytes())
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


@contextmanager
def _locked(path: Path, flags: int = 0) -> Iterator[int]:
    with opened(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, mode=0o600) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | flags)
        yield lock


def _unpack(image: Reference, home: Path, lock: int) -> None:
    partial = home.with_suffix(".partial")
    _remove(partial)
    partial.mkdir(mode=0o700)
    try:
        if isinstance(image.source, Path):
            layout, digest = image.source.absolute(), image.digest
        else:
            layout = partial / "pulled"
            _call(
                ["skopeo", "--tmpdir", ".", "copy", "--quiet", str(image), f"oci:pulled:{_TAG}"],
                partial,
                lock,
            )
            digest = json.loads((layout / "index.json").read_bytes())["manifests"][0]["digest"]
        env = _tag(layout, digest, partial / "layout")
        _call(["umoci", "raw", "unpack", "--rootless", "--image", f"layout:{_TAG}", "rootfs"], partial, lock)
        (partial / "whole").mkdir(mode=0o700)
        (partial / "whole/env.json").write_text(json.dumps(env))
        (partial / "rootfs").chmod(0o755)
        (partial / "rootfs").rename(partial / "whole/rootfs")
        (partial / "whole").rename(home)
    finally:
        _remove(partial)


def _tag(layout: Path, digest: str, tagged: Path) -> list[str]:
    """Make a layout that tags the digest, since umoci finds images only by tag. Return the image's Env."""
    try:
        for _ in range(_MAX_NESTING):
            content = _blob(layout, digest)
            if "manifests" not in (manifest := json.loads(content)):
                break
            digest = _for_this_host(manifest["manifests"])
        settings = json.loads(_blob(layout, manifest["config"]["digest"])).get("config") or {}
        env = [entry for entry in settings.get("Env") or () if "=" in entry and entry.isprintable()]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CannotStart(
            f"The digest names no image in {layout}; find it with `skopeo inspect oci:DIR:TAG`."
        ) from None
    annotations = {"org.opencontainers.image.ref.name": _TAG}
    entry = {"mediaType": _MANIFEST, "digest": digest, "size": len(content), "annotations": annotations}
    tagged.mkdir()
    (tagged / "blobs").symlink_to(layout / "blobs")
    (tagged / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
    (tagged / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
    return env


def _blob(layout: Path, digest: str) -> bytes:
    if not DIGEST.fullmatch(digest):  # it becomes part of a path
        raise ValueError(digest)
    try:
        with (layout / "blobs" / digest.replace(":", "/")).open("rb") as file:
            content = file.read(_MAX_DOCUMENT + 1)
    except OSError as error:
        raise CannotStart(
            f"Cannot read {digest} in {layout} ({error.strerror}); check the directory, "
            f"and the digest with `skopeo inspect oci:{layout}:TAG`."
        ) from None
    if len(content) > _MAX_DOCUMENT:
        raise ValueError(digest)
    if f"sha256:{hashlib.sha256(content).hexdigest()}" != digest:
        raise CannotStart(
            f"The content of {digest} in {layout} does not match its digest; copy the image again."
        )
    return content


def _for_this_host(manifests: list[dict[str, Any]]) -> str:
    architecture = _ARCHITECTURES.get(os.uname().machine, os.uname().machine)
    for entry in manifests:
        platform = entry.get("platform")
        if not platform or (platform["os"], platform["architecture"]) == ("linux", architecture):
            return str(entry["digest"])
    raise CannotStart(
        f"The image has no variant for linux/{architecture}; use one that was built for this host."
    )


def _call(command: list[str], directory: Path, lock: int) -> None:
    name = command[0]
    if (program := shutil.which(name, path="/usr/local/bin:/usr/bin:/bin")) is None:
        raise CannotStart(f"Images need {name}, which is not installed; run `sudo apt-get install {name}`.")
    # The tool holds the lock too, so that nobody takes over its directory while it outlives a killed run.
    done = subprocess.run(
        [program, *command[1:]], cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, pass_fds=[lock]
    )
    if done.returncode:
        said = ascii(done.stderr.decode(errors="ignore").strip().rpartition("\n")[2].strip("\u2a2f ")[-400:])
        raise CannotStart(
            f"{name} could not get the image ({said[1:-1]}); check its name, digest and content."
        )


def _remove(directory: Path) -> None:
    if directory.exists():
        for parent, names, _ in directory.walk():  # `walk` does not follow links
            for name in names:
                (parent / name).chmod(0o700)  # an image's directories may be closed even to their owner
        shutil.rmtree(directory)
