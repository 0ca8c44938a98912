"""Reads numbers, sizes and lengths of time, as Compose spells them."""

import re

from tightbox.netpolicy.errors import quoted
from tightbox.netpolicy.taskfile.keys import PROCESSES
from tightbox.netpolicy.taskfile.sandbox import MAX_CPUS, MAX_SIZE, MIB, MIN_CPUS
from tightbox.sandboxes.compose.reader import Value

_NUMBER = r"([0-9]{1,16}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})"
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TIME = re.compile(f"{_NUMBER}({'|'.join(_SECONDS_IN)})")
_LEAST_MEMORY = 16 * MIB


def bytes_of(value: Value) -> int:
    """Every unit is a power of 1024."""
    if not (size := re.fullmatch(rf"{_NUMBER} ?(?:([kmgt])i?)?b?", value.text().strip().lower())):
        raise _bad(value, "a size like 512m or 2gb")
    return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))


def memory_of(value: Value) -> int | None:
    if (size := bytes_of(value)) and not _LEAST_MEMORY <= size <= MAX_SIZE:
        raise _bad(value, "a size from 16m to 1024t")
    return size or None


def cpus_of(value: Value) -> float | None:
    cpus = float(text) if re.fullmatch(_NUMBER, text := value.text().strip()) else -1
    if cpus and not float(MIN_CPUS) <= cpus <= MAX_CPUS:
        raise _bad(value, f"a number from {MIN_CPUS} to {MAX_CPUS}")
    return cpus or None


def processes_of(value: Value) -> int | None:
    if (count := count_of(value)) and count not in PROCESSES:
        raise _bad(value, f"a number from 2 to {PROCESSES[-1]}")
    return count or None


def count_of(value: Value) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := value.text().strip()):
        raise _bad(value, "a whole number above 0")
    return int(text)


def seconds_of(value: Value) -> float:
    text = value.text().strip()
    if text != "0" and (not text or _TIME.sub("", text)):
        raise _bad(value, "a length of time like 5s or 1m30s")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in _TIME.findall(text))


def _bad(value: Value, wanted: str) -> Exception:
    return value.error(f"{value.key} is {quoted(value.text())}. Write {wanted}.")
