"""`tightbox verify` checks a trial's or a batch's folder against its seals, or a certificate."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tightbox.audits.audit import describe_reuse
from tightbox.audits.certificates.certificate import (
    BadCertificate,
    is_certificate,
    read_certificate,
)
from tightbox.audits.certificates.trust import trusted_sealers
from tightbox.batches.layout import MANIFEST_NAME
from tightbox.batches.results import verify_batch
from tightbox.batches.spec import BatchError
from tightbox.cli import options
from tightbox.cli.audit_view import read_properties
from tightbox.cli.options import BadInput
from tightbox.cli.output import exit_on, print_json, safe
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import ARTIFACTS_NAME, LOG_NAME, SUMMARY_NAME
from tightbox.evidence.verify import signer_among, verify_trial
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force


def verify(
    path: Annotated[
        Path,
        typer.Argument(metavar="PATH", help="A trial's or a batch's folder, or a certificate."),
    ],
    key: options.TrustedKeys = None,
    policy: options.Policy = None,
    as_json: options.AsJson = False,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Properties that the certificate must cover."),
    ] = None,
) -> None:
    """Check that a trial's evidence, or a certificate, is whole and unchanged.

    Exits 0 if it is intact, 1 if it is not, has expired or is revoked, 2 for bad input.
    """
    with exit_on(EvidenceError, BadInput, BatchError, TaskError, as_json=as_json, intact=False):
        ceiling = ceiling_in_force(policy)
        # A summary quotes what an agent chose, which could look like an envelope.
        if path.name not in (LOG_NAME, SUMMARY_NAME) and is_certificate(path):
            raise typer.Exit(_verify_certificate(path, key, ceiling, require, as_json))
        is_batch = os.path.isfile(path / MANIFEST_NAME) and not os.path.lexists(path / LOG_NAME)
        folder = path if is_batch else _trial_folder(path)
        if require:
            raise BadInput("--require is for a certificate, and this is a trial's folder.")
        keys, void = trusted_sealers(key, ceiling)
        if is_batch:
            result = verify_batch(folder, keys)
        else:
            result = verify_trial(folder, signer_among(keys, folder))
        if not result.intact:
            result = replace(result, problems=(*void, *result.problems))

    name = safe(folder)
    if as_json:
        print_json({"intact": result.intact, "problems": result.problems, "events": result.events})
    elif result.intact:
        typer.echo(f"{name}: intact, {result.events} event{'' if result.events == 1 else 's'}")
    else:
        typer.echo("\n  ".join([f"{name}: not intact", *result.problems]))
    raise typer.Exit(0 if result.intact else 1)


def _verify_certificate(
    path: Path,
    key: list[Path] | None,
    ceiling: Ceiling | None,
    require: list[str] | None,
    as_json: bool,
) -> int:
    required = read_properties(require) if require else []
    try:
        certificate = read_certificate(path, key, ceiling)
        facts, problems = certificate.as_dict(), list(certificate.shortfalls(required, ceiling))
        # One that was issued before there were assumptions has none.
        facts |= {key: certificate.predicate.get(key, []) for key in ("assumptions", "not_tested")}
        facts["reused"] = certificate.predicate.get("reused", {})
    except BadCertificate as error:
        facts, problems = {}, [str(error)]
    if as_json:
        print_json({"intact": not problems, "problems": problems, "certificate": facts or None})
        return 1 if problems else 0
    lines = [f"{path}: {'not intact' if problems else 'intact'}", *problems]
    if not problems:
        whom = f"the family of {facts['task']}" if facts["family"] else facts["task"]
        lines.append(f"{whom} held: {', '.join(facts['properties'])}")
        lines.append(f"issued {facts['issued']}, valid until {facts['expires']}")
        lines += [f"certificate id: {facts['digest']}", f"key id: {facts['key']}"]
        lines += filter(None, [describe_reuse(facts["reused"].items())])
        for waiver in certificate.predicate["waivers"]:
            lines.append("waived by {owner} until {expires}: {finding}".format_map(waiver))
        for each in facts["assumptions"]:
            accepted = f" (accepted by a {each['accepted_by']})" * bool(each["accepted_by"])
            lines.append(f"assumed{accepted}: {each['text']}")
        lines += [f"not tested: {gap}" for gap in facts["not_tested"]]
        if external := certificate.predicate.get("foreign"):
            lines += [f"{key}: {value}" for key, value in external.items()]
        else:
            lines.append("To see whether it fits a task, run tightbox preflight.")
    typer.echo("\n  ".join(safe(line) for line in lines))
    return 1 if problems else 0


def _trial_folder(path: Path) -> Path:
    try:
        if path.name in (LOG_NAME, SUMMARY_NAME) and path.is_file():
            return path.parent
        names = os.listdir(path)
    except OSError as error:
        cause = "It is not a certificate" if os.path.isfile(path) else error.strerror
        raise EvidenceError(f"{path}: {cause}. Give a trial's folder, or a certificate.") from error
    if {LOG_NAME, SUMMARY_NAME, ARTIFACTS_NAME}.isdisjoint(names):
        raise EvidenceError(f"{path} is not a trial's folder: it has no {LOG_NAME}.")
    return path
