"""Turns the bytes of a user's file into text, however an editor saved it."""

import json
import re

UNDECODABLE = "\ufffd"


def decode(data: bytes, errors: str = "strict") -> str:
    """Read UTF-8, UTF-16 or UTF-32 with any line ends, or raise `UnicodeDecodeError`.

    A file that may have comments is read with `errors="replace"`, since a legacy encoding is
    harmless there. Its reader must then refuse `UNDECODABLE` in every value.
    """
    text = data.decode(json.detect_encoding(data), errors)
    return re.sub("\r\r?\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
