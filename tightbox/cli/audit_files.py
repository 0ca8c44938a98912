"""The files that `tightbox audit` writes: where they may go, and its certificates."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tightbox.audits.audit import Report
from tightbox.audits.certificates.certificate import Certificate, is_certificate
from tightbox.audits.certificates.destination import withdraw
from tightbox.audits.certificates.issue import DEFAULT_VALIDITY, NotCertified, Terms
from tightbox.audits.static.reach import shown_paths
from tightbox.cli.audit_view import read_time
from tightbox.cli.options import BadInput
from tightbox.cli.output import say
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.keys import load_signing_key, signing_key
from tightbox.netpolicy.task import Task

type Certify = Callable[[Report], Certificate]

type Outputs = Mapping[str, Path]
"""By option, without its dashes."""


def check_outputs(outputs: Outputs, task: Task, key: Path | None) -> None:
    """Raises `BadInput` for a file that cannot, or must not, be written."""
    layers = task.ceiling.layers if task.ceiling else ()
    taken = {layer.path.resolve(): "the ceiling" for layer in layers}
    taken |= {task.path.resolve(): "the task"} | ({key.resolve(): "the key"} if key else {})
    for option, path in outputs.items():
        real, given = path.resolve(), f"--{option} {path}"
        # A certificate is put in place whole, by way of its folder.
        in_place = path.exists() and option != "certificate"
        is_open = os.access(path if in_place else real.parent, os.W_OK)
        if path.is_dir() or not is_open or not (in_place or real.parent.is_dir()):
            raise BadInput(f"{given} cannot be written. Name a file in a folder of yours.")
        if (what := taken.setdefault(real, f"--{option}")) != f"--{option}":
            raise BadInput(f"{given} would overwrite {what}. Name another file.")
        check_not_mounted(given, path.parent, task)


def check_not_mounted(given: str, folder: Path, task: Task) -> None:
    """An agent could have put a link in a folder that it can write to."""
    for mount in task.sandbox.mounts:
        if mount.writable and folder.resolve().is_relative_to(mount.source):
            raise BadInput(f"{given} is in a writable mount. Choose another place.")


def read_terms(
    path: Path | None, family: bool, key: Path | None, valid_for: str | None
) -> Terms | None:
    """How certificates are to be issued, if any was asked for."""
    if not path:
        if family or key or valid_for is not None:
            raise BadInput("--family, --signing-key and --valid-for need --certificate FILE.")
        return None
    validity = DEFAULT_VALIDITY if valid_for is None else read_time(valid_for, "--valid-for")
    try:
        signer = load_signing_key(key) if key else signing_key()
    except EvidenceError as error:
        raise BadInput(str(error)) from None
    return Terms(path.resolve(), signer, family, validity)


def check_certifiable(outputs: Outputs, task: Task, family: bool, key: Path | None) -> None:
    """Raises `BadInput` if the certificate would replace something else, or could never fit."""
    path = outputs["certificate"]
    if path.exists() and not (is_certificate(path) or (path.is_file() and not path.stat().st_size)):
        raise BadInput(f"--certificate {path} exists, and is not a certificate. Name another file.")
    bound = [each.source for each in shown_paths(task)]
    if task.grader and task.grader.source:
        bound.append(task.grader.source)
    for folder in bound:
        if key and key.resolve().is_relative_to(folder):
            raise BadInput(f"--signing-key {key} is in {folder}, which a sandbox sees. Move it.")
        for option, output in outputs.items():
            is_bound = not (family and folder == task.sandbox.workspace)
            if is_bound and output.resolve().is_relative_to(folder):
                raise BadInput(
                    f"--{option} {output} is in {folder}, whose content the certificate binds, so "
                    "it would never fit. Choose another place."
                )


def write_report(option: str, path: Path, text: str) -> bool:
    """Whether it was written."""
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        say(f"--{option} {path} was not written: {error.strerror}.")
        return False
    return True


def write_certificate(
    certify: Certify, report: Report, path: Path, origin: list[str]
) -> dict[str, Any]:
    """Returns the keys that the report's JSON gains."""
    try:
        issued = certify(report)
    except NotCertified as error:
        withdraw_earlier(path, origin)
        return {"certificate": None, "not_certified": str(error)}
    if issued.replaced:
        say(f"{path} held another task's certificate, kept as {issued.replaced}.")
    return {"certificate": issued.as_dict()}


def withdraw_earlier(path: Path, origin: list[str]) -> None:
    if note := withdraw(path.resolve(), origin):
        say(note)
