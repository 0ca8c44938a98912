import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightbox.evidence.text import printable


@pytest.mark.parametrize(
    "character", "\0\a\t\n\r\x1b\x7f\x9b\xad\u200b\u2028\u202e\u2066\u3164\ufe0f\udc80\U000e0041"
)
def test_invisible_character_is_spelt_out(character):
    shown = printable(character)
    assert shown.isascii()
    assert shown.isprintable()
    assert shown.encode().decode("unicode_escape") == character


def test_ordinary_text_is_kept():
    assert printable("caf\u00e9 \u65e5\u672c /a?b=c") == "caf\u00e9 \u65e5\u672c /a?b=c"


def test_long_text_is_cut_between_escapes():
    assert printable("a" * 10, 10) == "a" * 10
    assert printable("\x1b" * 100, 13) == "\\x1b\\x1b..."


@given(st.text(st.characters()), st.integers(0, 50))
def test_result_is_always_printable_and_bounded(text, limit):
    shown = printable(text, limit)
    assert shown.isprintable()
    assert len(shown) <= limit
