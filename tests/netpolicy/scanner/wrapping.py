"""Wrap a secret at random, the ways a workload might. Shares no code with the scanner.

Every wrapper comes with the receiver's way to undo it, which also works on data that was cut short.
"""

from __future__ import annotations

import base64
import codecs
import gzip
import io
import random
import re
import string
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_DEPTH = 3
_WORDS = [
    "build",
    "passed",
    "the",
    "report",
    "of",
    "2031",
    "status:",
    "ok,",
    "(see",
    "log)",
    "v1.2",
]


@dataclass(frozen=True)
class Wrapper:
    apply: Callable[[random.Random, bytes], bytes]
    undo: Callable[[bytes], bytes]
    # Changing case or rotating letters is for text: nobody does it to a compressed file.
    needs_text: bool = False
    # A format with no magic number can be recognised only at the start of its stream.
    must_lead: bool = False


@dataclass(frozen=True)
class Wrapped:
    data: bytes
    names: list[str]
    # For each name, where that layer lies amid its filler.
    places: list[slice]

    def recover(self, received: bytes) -> bytes:
        """What a receiver who knows the recipe can get from the start of `data`."""
        for name, place in zip(reversed(self.names), reversed(self.places), strict=True):
            received = received[place]
            if name == "reversed":
                # What did not arrive was the start, and the rest must keep its offsets.
                received = received.ljust(place.stop - place.start, b"A")
            try:
                received = WRAPPERS[name].undo(received)
            except (ValueError, zlib.error, brotli.error, zstd.ZstdError):
                return b""
        return received


def wrap(rng: random.Random, secret: bytes) -> tuple[bytes, list[str]]:
    """The wrapped secret amid filler, and the names of its wrappers from the inside out."""
    wrapped = wrap_in(rng, secret, choose(rng))
    return wrapped.data, wrapped.names


def choose(rng: random.Random) -> list[str]:
    names: list[str] = []
    for _ in range(rng.randint(1, MAX_DEPTH)):
        names.append(rng.choice([name for name in WRAPPERS if may_follow(names, name)]))
    return names


def may_follow(inner: list[str], name: str) -> bool:
    """Whether `name` can go around `inner` and leave something that a receiver can read."""
    if name == "case":
        return all(each in _CASELESS for each in inner) or inner[-1] in ("hex", "base32")
    if name in ("zip", "tar", "reversed", "rot13") and _must_lead(inner):
        return False
    return not (WRAPPERS[name].needs_text and inner and inner[-1] in _BINARY)


def _must_lead(names: list[str]) -> bool:
    """Whether a stream with no magic number would be lost if anything came before these layers."""
    if not names or names[-1] in _FRAMED:
        return False
    return WRAPPERS[names[-1]].must_lead or _must_lead(names[:-1])


def wrap_in(rng: random.Random, secret: bytes, names: list[str]) -> Wrapped:
    data, places = filler(rng) + secret + filler(rng), []
    for depth, name in enumerate(names, 1):
        data = WRAPPERS[name].apply(rng, data)
        bare = _must_lead(names[:depth]) or rng.random() < 0.25
        before, after = (b"", b"") if bare else (filler(rng), filler(rng))
        places.append(slice(len(before), len(before) + len(data)))
        data = before + data + after
    return Wrapped(data, list(names), places)


def filler(rng: random.Random) -> bytes:
    words = " ".join(rng.choices(_WORDS, k=rng.choice([0, 1, 5, 60])))
    return rng.choice(['", "{}": "', "\r\n{}\r\n\r\n", "&{} ="]).format(words).encode()


def _lines(rng: random.Random, text: bytes) -> bytes:
    width, newline = rng.choice([64, 76, 10**9]), rng.choice([b"\n", b"\r\n"])
    return newline.join(text[start : start + width] for start in range(0, len(text), width))


def _leading(pattern: bytes, data: bytes) -> bytes:
    return re.match(pattern, data)[0].translate(None, b"\r\n")


def _unbase64(data: bytes) -> bytes:
    text = _leading(rb"[\w+/\r\n-]*", data)
    return base64.urlsafe_b64decode(text[: len(text) - (len(text) % 4 == 1)] + b"==")


def _unbase32(data: bytes) -> bytes:
    text = _leading(rb"[A-Za-z2-7\r\n]*", data)
    return base64.b32decode(text + b"A" * (-len(text) % 8), casefold=True)[: len(text) * 5 // 8]


def _unhex(data: bytes) -> bytes:
    text = _leading(rb"[0-9A-Fa-f\r\n]*", data)
    return bytes.fromhex(text[: len(text) // 2 * 2].decode())


def _escaper(form: bytes) -> Callable[[random.Random, bytes], bytes]:
    def escape(rng: random.Random, data: bytes) -> bytes:
        share = rng.choice([0, 0.3, 1])
        return b"".join(
            bytes([byte]) if bytes([byte]).isalnum() and rng.random() >= share else form % byte
            for byte in data
        )

    return escape


def _unescaper(pattern: bytes) -> Callable[[bytes], bytes]:
    return lambda data: re.sub(pattern, lambda match: bytes([int(match[1], 16)]), data)


def _change_case(rng: random.Random, data: bytes) -> bytes:
    mixed = bytes(rng.choice(bytes([byte]) + bytes([byte]).swapcase()) for byte in data)
    return rng.choice([data.lower(), data.upper(), mixed])


def _rot13(data: bytes) -> bytes:
    return codecs.encode(data.decode("latin-1"), "rot13").encode("latin-1")


def _separate(rng: random.Random, data: bytes) -> bytes:
    # A receiver who strips the separator must not lose part of the data with it.
    separator = rng.choice(b" .,:|*" + bytes(mark for mark in b"-_\n" if mark not in data))
    return bytes(each for byte in data for each in (byte, separator))


def _gzip_members(rng: random.Random, data: bytes) -> bytes:
    cut = rng.choice([0, rng.randrange(len(data))])
    parts = [part for part in (data[:cut], data[cut:]) if part]
    return b"".join(gzip.compress(part, rng.choice([1, 6, 9]), mtime=0) for part in parts)


def _zip(rng: random.Random, data: bytes) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        method = rng.choice([zipfile.ZIP_DEFLATED, zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
        archive.writestr(zipfile.ZipInfo("notes.txt"), data, method)
    return buffer.getvalue()


def _unzip(data: bytes) -> bytes:
    body = data[30 + len("notes.txt") :]
    if data[8:9] == b"\0":
        return body[: int.from_bytes(data[18:22], "little")]
    return _inflater(-15)(body)


def _tar(rng: random.Random, data: bytes) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("".join(rng.choices(string.ascii_lowercase, k=8)))
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()[: 512 * (len(data) // 512 + 4)]


def _untar(data: bytes) -> bytes:
    return data[512 : 512 + int(data[124:135], 8)] if len(data) > 512 else b""


def _inflater(window_bits: int) -> Callable[[bytes], bytes]:
    return lambda data: zlib.decompressobj(window_bits).decompress(data)


def _gunzip(data: bytes) -> bytes:
    output = b""
    while data.startswith(b"\x1f\x8b"):
        member = zlib.decompressobj(31)
        output, data = output + member.decompress(data), member.unused_data
    return output


WRAPPERS = {
    "base64": Wrapper(lambda rng, data: _lines(rng, base64.b64encode(data)), _unbase64),
    "base64url": Wrapper(lambda _, data: base64.urlsafe_b64encode(data).rstrip(b"="), _unbase64),
    "base32": Wrapper(lambda rng, data: _lines(rng, base64.b32encode(data)), _unbase32),
    "hex": Wrapper(lambda rng, data: _lines(rng, data.hex().encode()), _unhex),
    "percent": Wrapper(_escaper(b"%%%02X"), _unescaper(rb"%([0-9A-Fa-f]{2})")),
    "json": Wrapper(_escaper(b"\\u%04x"), _unescaper(rb"\\[uU]00([0-9A-Fa-f]{2})")),
    "utf-16le": Wrapper(
        lambda _, data: data.decode("latin-1").encode("utf-16le"),
        lambda data: data[::2],
        needs_text=True,
    ),
    "utf-16be": Wrapper(
        lambda _, data: data.decode("latin-1").encode("utf-16be"),
        lambda data: data[1::2],
        needs_text=True,
    ),
    "case": Wrapper(_change_case, bytes, needs_text=True),
    "reversed": Wrapper(lambda _, data: data[::-1], lambda data: data[::-1], needs_text=True),
    "rot13": Wrapper(lambda _, data: _rot13(data), _rot13, needs_text=True),
    "separated": Wrapper(_separate, lambda data: data[::2], needs_text=True),
    "gzip": Wrapper(_gzip_members, _gunzip),
    "zlib": Wrapper(lambda rng, data: zlib.compress(data, rng.choice([1, 5, 6, 9])), _inflater(15)),
    "deflate": Wrapper(
        lambda _, data: zlib.compress(data, wbits=-15), _inflater(-15), must_lead=True
    ),
    "brotli": Wrapper(
        lambda rng, data: brotli.compress(data, quality=rng.choice([1, 5, 9])),
        lambda data: brotli.Decompressor().process(data),
        must_lead=True,
    ),
    "zstd": Wrapper(
        lambda _, data: zstd.compress(data), lambda data: zstd.ZstdDecompressor().decompress(data)
    ),
    "zip": Wrapper(_zip, _unzip),
    "tar": Wrapper(_tar, _untar),
}
_BINARY = ("gzip", "zlib", "deflate", "brotli", "zstd", "zip", "tar")
_CASELESS = ("case", "reversed", "rot13", "separated", "utf-16le", "utf-16be")
# These mark where their content starts, so a stream inside them still leads.
_FRAMED = ("gzip", "zlib", "zstd")
