"""An audit writes its reports and certificate here, having checked their paths before it starts."""

import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path

from tightbox.audits.audit import Report
from tightbox.audits.certificates.certificate import is_certificate
from tightbox.audits.certificates.issue import DEFAULT_VALIDITY, Terms
from tightbox.audits.reports.html import html_report
from tightbox.audits.reports.junit import junit_report
from tightbox.audits.reports.sarif import sarif_report
from tightbox.audits.static.reach import shown_paths
from tightbox.cli.options import BadInput
from tightbox.cli.output import say
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.keys import load_signing_key, signing_key
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.nodes import ConfigError, Source, node_of
from tightbox.netpolicy.taskfile.scalars import read_duration

type Outputs = Mapping[str, Path]
"""By option, without its dashes."""

_WRITERS = {"html": html_report, "sarif": sarif_report, "junit": junit_report}


def check_outputs(outputs: Outputs, task: Task, key: Path | None) -> None:
    """Raises `BadInput` for a file that cannot, or must not, be written."""
    inputs = {
        "the task": task.path,
        "the ceiling": task.ceiling and task.ceiling.path,
        "the key": key,
    }
    taken = {path.resolve(): what for what, path in inputs.items() if path}
    for option, path in outputs.items():
        real, given = path.resolve(), f"--{option} {path}"
        # A certificate is put in place whole, by way of its folder.
        in_place = path.exists() and option != "certificate"
        is_open = os.access(path if in_place else real.parent, os.W_OK)
        if path.is_dir() or not is_open or not (in_place or real.parent.is_dir()):
            raise BadInput(f"{given} cannot be written. Name a file in a folder of yours.")
        if (what := taken.setdefault(real, f"--{option}")) != f"--{option}":
            raise BadInput(f"{given} would overwrite {what}. Name another file.")
        for mount in task.sandbox.mounts:
            if mount.writable and path.parent.resolve().is_relative_to(mount.source):
                # An agent could have put a link there.
                raise BadInput(f"{given} is in a writable mount. Choose another place.")


def terms_for(
    outputs: Outputs, task: Task, family: bool, key: Path | None, valid_for: str | None
) -> Terms | None:
    """How the certificate is to be issued, if one was asked for."""
    if not (path := outputs.get("certificate")):
        if family or key or valid_for is not None:
            raise BadInput("--family, --signing-key and --valid-for need --certificate FILE.")
        return None
    if path.exists() and not (is_certificate(path) or (path.is_file() and not path.stat().st_size)):
        raise BadInput(f"--certificate {path} exists, and is not a certificate. Name another file.")
    for folder in _bound_folders(task):
        if key and key.resolve().is_relative_to(folder):
            raise BadInput(f"--signing-key {key} is in {folder}, which a sandbox sees. Move it.")
        for option, output in outputs.items():
            is_bound = not (family and folder == task.sandbox.workspace)
            if is_bound and output.resolve().is_relative_to(folder):
                raise BadInput(
                    f"--{option} {output} is in {folder}, whose content the certificate binds, so "
                    "it would never fit. Choose another place."
                )
    try:
        validity = DEFAULT_VALIDITY if valid_for is None else _validity(valid_for)
        return Terms(
            path.resolve(), load_signing_key(key) if key else signing_key(), family, validity
        )
    except (ConfigError, EvidenceError) as error:
        raise BadInput(str(error)) from None


def write_reports(outputs: Outputs, report: Report) -> bool:
    """Whether all were written."""
    is_whole = True
    for option, path in outputs.items():
        try:
            if option != "certificate":
                path.write_text(_WRITERS[option](report), encoding="utf-8", errors="replace")
        except OSError as error:
            say(f"--{option} {path} was not written: {error.strerror}.")
            is_whole = False
    return is_whole


def withdraw(path: Path) -> None:
    """Remove an earlier certificate, which would pass for this audit's."""
    if is_certificate(path):
        try:
            path.unlink()
            say(f"the earlier certificate {path} was removed.")
        except OSError as error:
            say(f"{path} is an earlier certificate, and cannot be removed: {error.strerror}.")


def _validity(text: str) -> timedelta:
    if text.strip().replace(".", "").isdigit():
        raise BadInput(f"--valid-for {text} has no unit. Write one like 30d or 12h.")
    return timedelta(seconds=read_duration(node_of(text, Source(Path()), "--valid-for")))


def _bound_folders(task: Task) -> Iterator[Path]:
    yield from (each.source for each in shown_paths(task))
    if task.grader and task.grader.source:
        yield task.grader.source
