"""Parses git's index and refs. The bytes may be a cell's, so git itself is never run on them."""

import hashlib
import re
import struct
from collections.abc import Iterator

LARGEST_INDEX = LARGEST_PACKED_REFS = 256 << 20
LARGEST_REF = 4096

_OBJECT_ID = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_PACKED = re.compile(rb"^([0-9a-f]{40}(?:[0-9a-f]{24})?) (refs/\S+)$", re.MULTILINE)
_STATUS_BYTES, _MODE = 40, slice(24, 28)
_EXTENDED, _NAME_LENGTH = 0x4000, 0xFFF

type IndexEntry = tuple[bytes, bytes]  # a path; its mode, object id and flags


def object_id(ref: bytes) -> str | None:
    """Return the object that a loose ref names, or None if it is symbolic or malformed."""
    text = ref.decode("ascii", "replace").strip()
    return text if _OBJECT_ID.fullmatch(text) else None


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


def index_entries(content: bytes) -> list[IndexEntry] | None:
    """Return what an index stages, without the times that `git status` refreshes. None if malformed."""
    for id_bytes in (20, 32):
        try:
            return list(_entries(content, id_bytes))
        except (ValueError, IndexError, struct.error):
            continue
    return None


def index_digest(content: bytes) -> str | None:
    if (entries := index_entries(content)) is None:
        return None
    return hashlib.sha256(b"".join(path + b"\0" + staged for path, staged in entries)).hexdigest()


def _entries(content: bytes, id_bytes: int) -> Iterator[IndexEntry]:
    signature, version, count = struct.unpack_from(">4sII", content)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError("not an index")
    at, path = 12, b""
    for _ in range(count):
        name_at = at + _STATUS_BYTES + id_bytes + 2
        flags = int.from_bytes(content[name_at - 2 : name_at])
        name_at += 2 if flags & _EXTENDED else 0
        staged = content[at + _MODE.start : at + _MODE.stop] + content[at + _STATUS_BYTES : name_at]
        kept = b""
        if version == 4:
            dropped, name_at = _varint(content, name_at)
            kept = path[: len(path) - dropped]
        end = content.index(0, name_at)
        path = kept + content[name_at:end]
        if not 0 < len(path) <= 4096 or min(len(path), _NAME_LENGTH) != flags & _NAME_LENGTH:
            raise ValueError("a name has the wrong length")
        at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
        yield path, staged
    while at < len(content) - id_bytes:
        name, size = struct.unpack_from(">4sI", content, at)
        if name == b"link":  # a split index keeps most of its entries in the file that this names
            yield b"", content[at + 8 : at + 8 + size]
        at += 8 + size
    if at != len(content) - id_bytes:
        raise ValueError("the index has the wrong length")


def _varint(content: bytes, at: int) -> tuple[int, int]:
    value = -1
    for position in range(at, at + 4):
        value = (value + 1) << 7 | content[position] & 0x7F
        if not content[position] & 0x80:
            return value, position + 1
    raise ValueError("a number is too long")
