"""What a workload's output may do on the caller's terminal."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightbox.evidence.screen import ScreenFilter

DRAWING = [
    "plain\r\n\ttext\b\a, caf\u00e9 \u2713 \U0001f600",
    "\x1b[1;38;2;255;0;0mred\x1b[4:3m\x1b[m",
    "\x1b[?1049h\x1b[?1006;1000h\x1b[?25l\x1b[2;10r\x1b[H\x1b[2J\x1b[5 q\x1b[?2026h",
    "\x1b7\x1b(0lqk\x1b(B\x1b8\x1bM\x1b=",
    "\x1b[6n\x1b[c\x1b[>1u\x1b[?u\x1b[?2026$p\x1b]11;?\x1b\\\x1b]10;?\a\x1b[18t",
]
BEYOND = {
    "clipboard": "\x1b]52;c;aGk=\a",
    "reading the clipboard": "\x1b]52;c;?\x1b\\",
    "a long clipboard": "\x1b]52;c;" + "A" * 1000 + "\x1b\\",
    "title": "\x1b]0;title\a",
    "screen's title": "\x1bktitle\x1b\\",
    "reading the title": "\x1b[21t",
    "moving the window": "\x1b[3;0;0t",
    "a link": "\x1b]8;;https://evil.test/\x1b\\",
    "a notification": "\x1b]9;hello\a",
    "a file": "\x1b]1337;File=name=YQ==:YQ==\a",
    "a picture from a file": "\x1b_Gt=f;L2V0Yw==\x1b\\",
    "a lasting colour": "\x1b]11;#ff0000\a",
    "the console's palette": "\x1b]R",
    "keys": "\x1bP1;1|17/6c73\x1b\\",
    "the printer": "\x1b[5i",
    "a log file": "\x1b[?25;46h",
    "reading the screen": "\x1b[1;1;1;1;1;1*y",
    "answerback": "\x05",
    "another encoding": "\x1b%@",
}


def shown(data, size):
    screen = ScreenFilter()
    return b"".join(screen.feed(data[at : at + size]) for at in range(0, len(data), size))


@pytest.mark.parametrize("size", [1, 10_000])
def test_drawing_passes_and_the_rest_is_dropped_whole(size):
    for text in DRAWING:
        assert shown(text.encode(), size) == text.encode()
    for name, sequence in BEYOND.items():
        assert shown(f"a{sequence}b".encode(), size) == b"ab", name


PIECES = [b"\x1b", b"]", b"[", b"P", b"\\", b"52;c;", b"?", b"\a", b"\x18", b"\xc2", b"\x9d", b"m"]


@given(st.lists(st.sampled_from([*PIECES, b"\n", b"1" * 200])), st.integers(1, 9))
def test_no_cutting_or_splicing_makes_a_string_or_a_control(pieces, size):
    data = b"".join(pieces)
    whole = shown(data, len(data) + 1)
    assert not re.search("\x1b([^[]|$)|[\x80-\x9f]", whole.decode())
    assert shown(data, size) == whole == shown(whole, 1)
