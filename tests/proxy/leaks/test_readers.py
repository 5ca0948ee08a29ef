"""What the leak guard's readers give to the search, and how much work they do at once."""

import gzip
import zlib

import pytest

from outgate.proxy.leaks.readers import FREE_BYTES, MAX_RATIO, BodyReader, MessageReader
from outgate.proxy.messages import BadMessage
from outgate.proxy.staged import PIECE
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


def test_a_gzip_file_is_found_behind_false_starts_at_every_border():
    body = b"--form\r\n\x1f\x8b\x08\xff" + gzip.compress(b"one") + b"\x1f" + gzip.compress(TEXT) + b"--form--"
    for cut in range(len(body)):
        assert TEXT in searched(lambda search: BodyReader((), search), [body[:cut], body[cut:]])[-1]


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
