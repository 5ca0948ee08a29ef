"""Parses git's refs. The bytes may be a cell's, so git itself is never run on them."""

import hashlib
import re

LARGEST_PACKED_REFS = 256 << 20
LARGEST_REF = 4096

_OBJECT_ID = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_PACKED = re.compile(rb"^([0-9a-f]{40}(?:[0-9a-f]{24})?) (refs/\S+)$", re.MULTILINE)


def object_id(ref: bytes) -> str | None:
    """Return the object that a loose ref names, or None if it is symbolic or malformed."""
    text = ref.decode("ascii", "replace").strip()
    return text if _OBJECT_ID.fullmatch(text) else None


def hash_object(algorithm: str, content: bytes, kind: bytes = b"blob") -> str:
    """Return the name under which git stores the content."""
    return hashlib.new(algorithm, b"%s %d\0%s" % (kind, len(content), content)).hexdigest()


def symbolic_target(ref: bytes) -> str | None:
    text = ref.decode(errors="surrogateescape").strip()
    name = text.removeprefix("ref: ")
    return name if text.startswith("ref: refs/") and is_plain_path(name) else None


def packed_refs(content: bytes) -> dict[str, str]:
    found = ((name.decode(errors="surrogateescape"), value) for value, name in _PACKED.findall(content))
    return {name: value.decode() for name, value in found if is_plain_path(name)}


def is_plain_path(path: str) -> bool:
    """Whether a relative path stays below its directory."""
    return "\0" not in path and {"", ".", ".."}.isdisjoint(path.split("/"))
