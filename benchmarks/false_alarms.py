"""Stream ordinary files past all eight kinds of credential, and count what the scanner refuses.

python benchmarks/false_alarms.py /usr --mib 1024
"""

from __future__ import annotations

import argparse
import random
import time
from collections.abc import Iterator
from pathlib import Path

from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.scanner.scanner import Scanner, ScanStream

CHUNK = 32 * 1024
MIB = 1024 * 1024
ARCHIVES = (".br", ".gz", ".jar", ".jmod", ".pack", ".tar", ".tgz", ".whl", ".zip", ".zst")


def files_under(folders: list[Path], seed: int) -> Iterator[Path]:
    """In a seeded order, so that a limit on size gives a fair sample."""
    paths = sorted(
        folder / name for root in folders for folder, _, names in root.walk() for name in names
    )
    random.Random(seed).shuffle(paths)
    return (path for path in paths if path.is_file() and not path.is_symlink())


def upload(path: Path, stream: ScanStream) -> tuple[int, float]:
    """Returns the file's length, and the processor time of its slowest chunk."""
    length, slowest = 0, 0.0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            started = time.process_time()
            stream.feed(chunk)
            slowest = max(slowest, time.process_time() - started)
            length += len(chunk)
    stream.finish()
    return length, slowest


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--mib", type=int, default=1024, help="stop after this much")
    parser.add_argument("--seed", type=int, default=0, help="chooses the files")
    options = parser.parse_args()

    scanner = Scanner(mint(CredentialSpec(kind.value, kind)) for kind in CredentialKind)
    # Patterns are compiled only after some use, which must not count as the slowest chunk.
    scanner.scan(b"Warm up, 100%25. " * 64 * 1024)
    files = archives = total = alarms = unreadable = 0
    slowest, started = 0.0, time.process_time()
    for path in files_under(options.folders, options.seed):
        stream = scanner.stream()
        try:
            length, slowest_here = upload(path, stream)
        except PermissionError:
            continue
        files, total, slowest = files + 1, total + length, max(slowest, slowest_here)
        archives += path.suffix in ARCHIVES
        alarms += bool(stream.findings)
        unreadable += bool(stream.unreadable)
        if stream.findings or stream.unreadable:
            print(f"{path}: {stream.findings or stream.unreadable}", flush=True)
        if total >= options.mib * MIB:
            break

    rate = total / (time.process_time() - started) / 1e6
    print(f"{files} files ({archives} archives), {total / MIB:.0f} MiB")
    print(f"{alarms} false alarms, {unreadable} unreadable")
    print(f"{rate:.0f} MB/s, slowest chunk {slowest * 1000:.0f} ms")
    return int(bool(alarms or unreadable))


if __name__ == "__main__":
    raise SystemExit(main())
