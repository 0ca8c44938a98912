"""Makes up conversations with a model, and changes them from turn to turn as clients do."""

import base64
import gzip
import json
import random
import struct
import sys
import zlib
from functools import cache

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CODINGS = {"gzip": lambda data: gzip.compress(data, 1), "zstd": zstd.compress}
_LINES = (
    "\ndef {}_{}(self, {}: {}) -> {}:\n",
    "    # The {} of a {} is {}, unless its {} has {}.\n",
    '    {} = {}.{}({{"{}": "{}"}})\n',
    "    if {} % 16 and not {}_{}_{}_{}:\n",
    '        raise {}Error(f"{} {}: {{{}}}\\n{}")\n',
    "    return [{} for {} in {}.{}[1:] if {}]\n",
)


@cache
def _source() -> str:
    rng = random.Random(0)
    names = ["".join(rng.choices("etaoinshrdlcumwfgypb", k=rng.randint(2, 9))) for _ in range(900)]
    return "".join(rng.choice(_LINES).format(*rng.choices(names, k=5)) for _ in range(6000))


def text(rng: random.Random, length: int) -> str:
    """Source code, in an order that does not come again."""
    starts = [rng.randrange(len(_source()) - 500) for _ in range(length // 500 + 1)]
    return "".join(_source()[start : start + 500] for start in starts)[:length]


def png(pixels: bytes) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", len(pixels) - 1, 1, 8, 0, 0, 0, 0)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(pixels, 1)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(parts)


def said(words: str, role: str = "user") -> dict:
    return {"role": role, "content": [{"type": "text", "text": words}]}


def message(rng: random.Random) -> dict:
    return said(text(rng, rng.choice([60, 400, 2000, 6000])), rng.choice(["user", "assistant"]))


def screenshot(rng: random.Random, size: int = 60_000, last_pixels: bytes = b"") -> dict:
    data = base64.b64encode(png(bytes(9000) + rng.randbytes(size) + last_pixels)).decode()
    source = {"type": "base64", "media_type": "image/png", "data": data}
    return {"role": "user", "content": [{"type": "image", "source": source}]}


def messages(rng: random.Random, size: int) -> list[dict]:
    return [message(rng) for _ in range(size // 2300)]


def body(history: list[dict], before: dict | None = None, **after) -> bytes:
    call = {**(before or {}), "messages": history, "model": "m", **after}
    return json.dumps(call, ensure_ascii=False, separators=(",", ":")).encode()


def grow(rng, history):
    return body(history)


def stamp(rng, history):
    return body(history, {"system": f"The time is {rng.randrange(10 ** rng.randint(1, 12))}."})


def move_cache_marks(rng, history):
    mark = {"cache_control": {"type": "ephemeral"}}
    marked = [{**each, "content": [each["content"][0] | mark]} for each in history[-3:]]
    return body(history[:-3] + marked, tools=[{"name": "ls", "input_schema": {}}])


def drop_oldest(rng, history):
    del history[0]
    return body(history)


def compact_one(rng, history):
    history[rng.randrange(len(history))] = said("[left out]")
    return body(history)


def indent(rng, history):
    return json.dumps({"model": "m", "messages": history}, indent=2).encode()


CLIENTS = (grow, stamp, move_cache_marks, drop_oldest, compact_one, indent)
