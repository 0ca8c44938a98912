"""`tightbox preflight` is the quick gate before a run."""

from functools import partial

import typer

from tightbox.audits.certificates.certificate import UnreadableCertificate
from tightbox.audits.preflight import prepare, run_preflight
from tightbox.cli import options
from tightbox.cli.audit_view import (
    EXIT_STATUS,
    build_aloud,
    exit_unless_started,
    print_report,
    read_max_age,
    read_properties,
    showing_progress,
)
from tightbox.cli.options import BadInput
from tightbox.cli.output import print_json, safe
from tightbox.netpolicy.taskfile.ceiling import load_under


def preflight(
    task: options.TaskFile,
    certificate: options.CertificateFile = None,
    key: options.TrustedKeys = None,
    policy: options.Policy = None,
    require: options.Require = None,
    workspace: options.Workspace = None,
    build: options.Build = False,
    max_age: options.MaxAge = None,
    as_json: options.AsJson = False,
) -> None:
    """Check that a certificate still fits, and run the audit's quick checks.

    Exits 0 if it held, 1 for a breach, drift or a bad signature, 2 for bad input, 3 if it is
    inconclusive.
    """
    with exit_unless_started(as_json), showing_progress() as progress:
        if key and not certificate:
            raise BadInput("--key is for checking a certificate. Pass --certificate FILE too.")
        required, age = read_properties(require), read_max_age(max_age)
        loaded = load_under(task, policy, workspace)
        prepare_task = partial(prepare, may_use_network=build, build=build_aloud)
        try:
            result = run_preflight(
                loaded, certificate, key, required, prepare_task, progress, max_age=age
            )
        except UnreadableCertificate as error:
            raise BadInput(str(error)) from None

    lines = []
    if as_json:
        print_json(result.as_dict())
    elif result.report is None:
        fault = "does not fit" if result.certificate else "is not intact"
        lines = [f"{certificate} {fault}:", *(f"  {each}" for each in result.drift)]
        lines.append(f"{loaded.name}: {result.verdict} (no check was run)")
    else:
        if result.certificate:
            expires = result.certificate.predicate["expires"]
            typer.echo(safe(f"{certificate} fits, and is valid until {expires}.") + "\n")
        print_report(result.report)
    for line in lines:
        typer.echo(safe(line))
    raise typer.Exit(EXIT_STATUS[result.verdict])
