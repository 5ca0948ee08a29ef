"""A library that makes `ls -l` and `stat` work on the gVisor of 2022. For x86-64.

That gVisor answers EINVAL when statx is given AT_NO_AUTOMOUNT, as coreutils 9 always does. The library is
preloaded in the cell and clears the flag, which means nothing there. It has the cell's rights and guards
nothing. It is one function of eight instructions, assembled here so that no compiler is needed.
"""

import struct

_FUNCTION = bytes.fromhex(  # statx(directory, path, flags, mask, buffer)
    "4d89c1"  # mov r9, r8             each argument moves up by one
    "4189c8"  # mov r8d, ecx
    "89d1"  # mov ecx, edx
    "80e5f7"  # and ch, ~8             flags &= ~AT_NO_AUTOMOUNT
    "4889f2"  # mov rdx, rsi
    "4863f7"  # movsxd rsi, edi
    "bf4c010000"  # mov edi, 332       SYS_statx
    "ff2504000000"  # jmp [rip + 4]    to the C library's syscall(), which sets errno
    "00000000"  # padding, up to the slot for its address
)
_NAMES = b"\0statx\0syscall\0"

# The offset of each part, which is the same in the file and in memory.
_SEGMENTS, _DYNAMIC, _HASH, _SYMBOLS, _STRINGS, _RELOCATION, _CODE, _END = range(64, 64 + 8 * 192, 192)
_SLOT = _CODE + len(_FUNCTION)

_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_WRITE, _EXECUTE = 6, 1
_GLOBAL_FUNCTION, _R_GLOB_DAT = 0x12, 6
_TAGS = (
    (4, _HASH),  # DT_HASH
    (5, _STRINGS),  # DT_STRTAB
    (6, _SYMBOLS),  # DT_SYMTAB
    (7, _RELOCATION),  # DT_RELA
    (8, 24),  # DT_RELASZ
    (9, 24),  # DT_RELAENT
    (10, len(_NAMES)),  # DT_STRSZ
    (11, 24),  # DT_SYMENT
    (0, 0),
)


def library() -> bytes:
    parts = {
        # A 64-bit little-endian shared object for x86-64, with three segments and no sections.
        0: struct.pack("<16sHHIQQQIHHH6x", b"\x7fELF\2\1\1", 3, 62, 1, 0, _SEGMENTS, 0, 0, 64, 56, 3),
        _SEGMENTS: _segment(_PT_LOAD, _READ_WRITE | _EXECUTE, 0, _END, 4096)
        + _segment(_PT_DYNAMIC, _READ_WRITE, _DYNAMIC, 16 * len(_TAGS), 8)
        + _segment(_PT_GNU_STACK, _READ_WRITE, 0, 0, 16),
        _DYNAMIC: b"".join(struct.pack("<QQ", *tag) for tag in _TAGS),
        _HASH: struct.pack("<6I", 1, 3, 1, 0, 0, 0),  # one bucket, which holds statx
        _SYMBOLS: bytes(24) + _symbol(b"statx", _CODE) + _symbol(b"syscall", 0),
        _STRINGS: _NAMES,
        _RELOCATION: struct.pack("<QIIq", _SLOT, _R_GLOB_DAT, 2, 0),
        _CODE: _FUNCTION,
    }
    image = bytearray(_END)
    for start, part in parts.items():
        image[start : start + len(part)] = part
    return bytes(image)


def _segment(kind: int, access: int, start: int, size: int, alignment: int) -> bytes:
    return struct.pack("<IIQQQQQQ", kind, access, start, start, start, size, size, alignment)


def _symbol(name: bytes, address: int) -> bytes:
    """Return an ELF symbol table entry. A symbol without an address comes from another library."""
    return struct.pack("<IBxHQQ", _NAMES.index(name), _GLOBAL_FUNCTION, bool(address), address, 0)
