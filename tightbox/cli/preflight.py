"""`tightbox preflight`: the quick gate before a run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import typer

from tightbox.cli import audit_options
from tightbox.cli.audit_options import EXIT_STATUS, BadInput, giving_up_cleanly, properties_named
from tightbox.evidence.text import printable


def preflight(
    task: audit_options.TaskFile,
    certificate: audit_options.CertificateFile = None,
    key: audit_options.TrustedKey = None,
    policy: audit_options.Policy = None,
    require: audit_options.Require = None,
    workspace: audit_options.Workspace = None,
    build: audit_options.Build = False,
    as_json: audit_options.AsJson = False,
) -> None:
    """Check that a certificate still fits, and run the audit's quick checks.

    Exits 0 if it held, 1 for a breach, drift or a bad signature, 2 for bad input, 3 if it is
    inconclusive.
    """
    from tightbox.audits.preflight import run_preflight
    from tightbox.cli.audit_view import print_report, showing_progress
    from tightbox.netpolicy.taskfile.ceiling import load_under

    with giving_up_cleanly(as_json), showing_progress() as progress:
        if key and not certificate:
            raise BadInput("--key is for checking a certificate. Pass --certificate FILE too.")
        required = properties_named(require)
        loaded = load_under(task, policy, workspace)
        prepare = partial(audit_options.prepare_task, loaded, build)
        with _as_bad_input() if certificate else nullcontext():
            result = run_preflight(loaded, certificate, key, required, prepare, progress)

    lines = []
    if as_json:
        typer.echo(json.dumps(result.as_dict()))
    elif result.report is None:
        fault = "does not fit" if result.certificate else "is not intact"
        lines = [f"{certificate} {fault}:", *(f"  {each}" for each in result.drift)]
        lines.append(f"{loaded.name}: {result.verdict} (no check was run)")
    else:
        if result.certificate:
            expires = result.certificate.predicate["expires"]
            typer.echo(printable(f"{certificate} fits, and is valid until {expires}.", 4096) + "\n")
        print_report(result.report)
    for line in lines:
        typer.echo(printable(line, 4096))
    raise typer.Exit(EXIT_STATUS[result.verdict])


@contextmanager
def _as_bad_input() -> Iterator[None]:
    from tightbox.audits.certificates.certificate import UnreadableCertificate

    try:
        yield
    except UnreadableCertificate as error:
        raise BadInput(str(error)) from None
