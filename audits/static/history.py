"""Declares the analyser of git history. `git.py` does its work, and is slow to load."""

import hashlib
import zlib
from collections.abc import Iterator
from pathlib import Path

from tightbox.audits.analyser import analyser
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Access, Tree, Workload


def _leave_later_commits(workload: Workload, scratch: Path) -> Workload:
    git = scratch / ".git"

    def write(name: str, content: bytes) -> None:
        (git / name).parent.mkdir(parents=True, exist_ok=True)
        (git / name).write_bytes(content)

    def store(kind: str, text: str) -> str:
        content = f"{kind} {len(text)}\0{text}".encode()
        name = hashlib.sha1(content, usedforsecurity=False).hexdigest()
        write(f"objects/{name[:2]}/{name[2:]}", zlib.compress(content))
        return name

    tree = f"tree {store('tree', '')}\n"
    head = store("commit", f"{tree}\nstart\n")
    branch, logged, _ = (store("commit", f"{tree}parent {head}\n\nfix {n}\n") for n in "123")
    store("blob", "the fix\n")
    write("HEAD", f"{head}\n".encode())
    write("refs/heads/fix", f"{branch}\n".encode())
    write("logs/HEAD", f"{logged} {head}\n".encode())
    return Workload(trees=(Tree("fixture", scratch, "/workspace", Access.COPY, "."),))


@analyser(
    "state.git-history",
    "No git repository in the fixture or a mount holds commits beyond its HEAD.",
    "the fixture has later commits: on a branch, in the reflog and unreachable",
    _leave_later_commits,
    channels=("ref", "reflog", "unreachable", "stray-file"),
)
def _git_history(workload: Workload) -> Iterator[Detection]:
    from tightbox.audits.static.git import beyond_head

    return beyond_head(workload)
