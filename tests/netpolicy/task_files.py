"""Writes task files for tests, and loads them."""

from pathlib import Path
from textwrap import dedent

import pytest

from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.load import load_task


def load_bytes(folder: Path, content: bytes) -> Task:
    path = folder / "task.yaml"
    path.write_bytes(content)
    return load_task(path)


def load(folder: Path, body: str) -> Task:
    """Load `body` beneath a version line, so that its first line is line 2."""
    return load_bytes(folder, ("version: 1\n" + dedent(body).lstrip("\n")).encode())


def complaint(folder: Path, content: str | bytes) -> str:
    with pytest.raises(TaskError) as caught:
        load(folder, content) if isinstance(content, str) else load_bytes(folder, content)
    return str(caught.value).replace(f"{folder}/", "")
