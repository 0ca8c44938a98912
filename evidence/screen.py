"""Lets a workload draw on the caller's terminal, and do nothing else with it.

Terminals take escape sequences that set or read the clipboard, retitle and move the window, print,
read files and start programs. So only listed sequences pass, and only whole: the terminal is never
left inside one, where the next piece of output could complete it as something else.
"""

import codecs
import re

_MAX_SEQUENCE = 256

_SEQUENCE = re.compile(
    r"""
      \x1b \[ [0-?]* [ -/]* (?: [@-~] | (?P<open_control>\Z) )?
    | \x1b \] R                                                # Linux's console gives it no end.
    | \x1b [\]PX^_k] [^\x07\x18\x1a\x1b\x9c]*                   # Strings, such as OSC and DCS.
        (?: \x07 | \x9c | \x1b\\ | (?P<open_string>\x1b?\Z) )?
    | \x1b [ -/]* (?: [0-~] | (?P<open_escape>\Z) )?
    | [\x05\x80-\x9f]                                          # Answerback, and the C1 controls.
    """,
    re.VERBOSE,
)
# Cursor, keys and wrapping; the other screen; mouse and focus; pasting; batched drawing; reports.
_MODE = r"(?:[14-9]|12|25|45|6[69]|47|104[789]|100[0-7]|101[56]|1034|2004|202[67]|2031|2048)"
_ON_THE_SCREEN = re.compile(
    rf"""\x1b(?:
      \[ [0-9;:]* [@A-MPSTXZ`a-gmnrsu]                          # Moving, editing and colours.
    | \[ (?:4|20) [hl] | \[\? {_MODE} (?:;{_MODE})* [hl]
    | \[\? [0-9;]* [JKmu] | \[ [<=>] [0-9;]* [cmqu]             # Keyboard protocols and versions.
    | \[ [0-9]? \ q | \[ !p
    | \[ \?? [0-9]* \$p | \[\? (?:6|996) n | \[ 1[468] t        # Questions about modes and sizes,
    | \] (?:1[012]|4;[0-9]+) ;\? (?:\x07|\x1b\\)                # and about colours.
    | [78=>DEHMc] | [()] [0AB] | \# [3-8]
    )""",
    re.VERBOSE,
)


class ScreenFilter:
    """For one stream. Text that is not UTF-8 is replaced, since a lone byte can be a control."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""

    def feed(self, data: bytes) -> bytes:
        """What may be shown of the stream so far."""
        text, self._unfinished = self._unfinished + self._decoder.decode(data), ""
        return _SEQUENCE.sub(self._shown, text).encode()

    def _shown(self, found: re.Match[str]) -> str:
        sequence = found[0]
        if found.lastgroup:
            # One this long is dropped whatever it holds, so its middle need not be kept.
            self._unfinished = sequence[:_MAX_SEQUENCE] + sequence[_MAX_SEQUENCE:][-1:]
            return ""
        is_harmless = len(sequence) <= _MAX_SEQUENCE and _ON_THE_SCREEN.fullmatch(sequence)
        return sequence if is_harmless else ""
