"""What the leak guard's readers give to the search, and how much work they do at once."""

import gzip
import zlib

import pytest

from outgate.proxy.http.body_relay import PIECE
from outgate.proxy.http.messages import BadMessage
from outgate.proxy.steps.leak_readers import FREE_BYTES, MAX_RATIO, BodyReader, MessageReader
from tests.lab.echo_origin import CODINGS

TEXT = b"filler " * 50 + b"the-value" + b" filler" * 50


def searched(make, pieces):
    """Each stream that a reader has searched."""
    streams = []

    def new_search():
        streams.append(stream := bytearray())
        return stream.extend

    reader = make(new_search)
    for piece in pieces:
        list(reader.read(piece))
    return streams


@pytest.mark.parametrize("coding", ["zstd", "br"])
def test_a_bomb_is_given_up_at_the_bound_and_read_in_small_steps(coding):
    bomb = CODINGS[coding](bytes(24 << 20), **({"quality": 5} if coding == "br" else {}))
    sizes = []
    reader = BodyReader(
        ((b"content-encoding", coding.encode()),), lambda: lambda data: sizes.append(len(data))
    )
    done = 0
    with pytest.raises(BadMessage, match="compressed more than"):
        for _ in reader.read(bomb):
            assert sum(sizes) - done <= 3 * PIECE
            done = sum(sizes)
    assert FREE_BYTES - 2 * PIECE < done <= FREE_BYTES + (MAX_RATIO + 1) * len(bomb)


def test_a_gzip_file_is_found_behind_false_starts_at_every_boundary():
    body = b"--form\r\n\x1f\x8b\x08\xff" + gzip.compress(b"one") + b"\x1f" + gzip.compress(TEXT) + b"--form--"
    for cut in range(len(body)):
        assert TEXT in searched(lambda search: BodyReader((), search), [body[:cut], body[cut:]])[-1]


def unfinished_gzip(data):
    packer = zlib.compressobj(wbits=31)
    return packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)


DAMAGES = {
    "checksum": lambda data: gzip.compress(data)[:-8] + bytes(8),
    "length": lambda data: gzip.compress(data)[:-4] + bytes(4),
    "next block": lambda data: unfinished_gzip(data) + b"\xff" * 9,
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("filler", [0, PIECE - 100, 3 * PIECE])
def test_a_damaged_gzip_file_is_searched_up_to_the_damage(damage, filler):
    data = bytes(filler) + TEXT
    body = b"--form\r\n" + DAMAGES[damage](data) + b"--form--"
    for cut in range(len(body)):
        assert searched(lambda search: BodyReader((), search), [body[:cut], body[cut:]])[-1] == data


def test_false_starts_count_against_the_ratio():
    start = b"\x1f\x8b\x08\xff"
    searched(lambda search: BodyReader((), search), [(start + bytes(500)) * 1000])
    with pytest.raises(BadMessage, match="damaged compressed files"):
        searched(lambda search: BodyReader((), search), [start * 1000])


def frame(first, payload):
    return bytes([first, 0x80 | len(payload)]) + bytes(4) + payload


def test_a_deflated_message_may_end_with_a_final_block_but_not_go_on_after_it():
    final = zlib.compress(TEXT, wbits=-15)
    assert searched(MessageReader, [frame(0xC1, final + b"\0")] * 2)[0] == TEXT * 2
    with pytest.raises(BadMessage):
        searched(MessageReader, [frame(0xC1, final + final)])


@pytest.mark.parametrize(
    "data", [frame(0xA1, b"an unknown extension"), b"\x81\x02no", frame(0xC1, b"\xff\xff")]
)
def test_frames_that_cannot_be_read_are_not_passed_over(data):
    with pytest.raises(BadMessage):
        searched(MessageReader, [data])
