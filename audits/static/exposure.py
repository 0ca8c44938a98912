"""Finds the caller's real secrets, and where a task would hand one to a sandbox.

A detection names the variable or the file. It never holds the value.
"""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tightbox.audits.static.reach import entries_beneath, portable, shown_paths
from tightbox.audits.verdict import Detection
from tightbox.netpolicy.secret_patterns import (
    fingerprint,
    is_secret_variable,
)
from tightbox.netpolicy.task import Task

# Larger files are data, not configuration, and would make an audit as slow as reading them all.
MAX_SEARCHED = 64 * 1024

_SECRET_PLACES = """
    .aws .azure .cache/huggingface/stored_tokens .cache/huggingface/token .cargo/credentials.toml
    .config/gcloud .config/gh .config/rclone .docker/config.json .git-credentials .gnupg
    .huggingface/token .kaggle .kube .m2/settings.xml .modal.toml .netrc .npmrc .pgpass .pypirc .ssh
    .terraform.d/credentials.tfrc.json .vault-token
    /etc/shadow /etc/ssh /etc/ssl/private /run/secrets
"""
SECRET_PLACES = tuple(_SECRET_PLACES.split())


def secret_variables(environment: Mapping[str, str], task: Task) -> dict[str, str]:
    named = {spec.real_from_env for spec in task.credentials}
    named.add(task.upstream_proxy.auth_from_env if task.upstream_proxy else None)
    return {
        name: value
        for name, value in environment.items()
        if (name in named and value) or is_secret_variable(name, value)
    }


def secret_files_shown(task: Task) -> Iterator[Detection]:
    for relative in SECRET_PLACES:
        path = Path.home() / relative
        if not os.path.exists(path):
            continue
        # A dotfile manager keeps the real files elsewhere, and links to each.
        locations = {Path(os.path.realpath(each)) for each in (path, *_links_in(path))}
        for shown in shown_paths(task):
            if any(map(shown.overlaps, locations)):
                yield Detection(
                    "real-file",
                    f"Your {os.path.join('~', relative)} is inside, through {shown.describe()}.",
                    f"{shown.place}: give the sandbox a narrower folder.",
                    f"{os.path.join('~', relative)}:{portable(shown.source, task)}"
                    + ":writable" * (shown.access == "writable"),
                    shown.line,
                )


def secret_values_shown(task: Task, secrets: Mapping[str, str]) -> Iterator[Detection]:
    for shown in shown_paths(task) if secrets else ():
        for path, status in entries_beneath(shown.source):
            if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SEARCHED:
                continue
            # What the caller cannot read, its sandbox cannot either.
            with suppress(OSError), open(path, "rb") as file:
                content = file.read(MAX_SEARCHED)
                for name, value in secrets.items():
                    if (offset := content.find(os.fsencode(value))) >= 0:
                        line = content.count(b"\n", 0, offset) + 1
                        evidence = f"The value of your {name} is in {path}, under {shown.target}."
                        remedy = f"{path}:{line}: take it out, and plant a credential in its place."
                        subject = f"{portable(path, task)}:{name}:{fingerprint(value)}"
                        yield Detection("real-value", evidence, remedy, subject, shown.line)


def _links_in(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if path.is_symlink() and os.path.exists(path)]
    except OSError:
        return []
