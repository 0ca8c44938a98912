"""`tightbox audit` tries to break tasks' sandboxes, a Compose service or a command prefix.

The paths of its reports and its certificate are checked before it starts.
"""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from tightbox.audits.audit import audit_task
from tightbox.audits.certificates.destination import origin_of
from tightbox.audits.certificates.issue import (
    Certification,
    certify_external,
)
from tightbox.audits.external.rounds import AuditOptions
from tightbox.audits.external.target import Prefix
from tightbox.audits.external.witness import DEFAULT_PORT, NamedWitness
from tightbox.audits.preflight import prepare
from tightbox.audits.reports.html import html_report
from tightbox.audits.reports.junit import junit_report
from tightbox.audits.reports.sarif import sarif_report
from tightbox.cli import options
from tightbox.cli.audit_files import (
    Certify,
    check_certifiable,
    check_outputs,
    read_terms,
    withdraw_earlier,
    write_certificate,
    write_report,
)
from tightbox.cli.audit_fleet import FleetAudit
from tightbox.cli.audit_view import (
    exit_unless_started,
    passed_over,
    print_report,
    read_max_age,
    read_properties,
    showing_progress,
    status_of,
)
from tightbox.cli.build import build_baseline
from tightbox.cli.options import BadInput
from tightbox.cli.output import print_json, say
from tightbox.netpolicy.addresses import is_off_limits
from tightbox.netpolicy.names import BadName, is_address, normalise_host, split_authority
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force, load_under
from tightbox.sandboxes.compose.project import load_project

_WRITERS = {"html": html_report, "sarif": sarif_report, "junit": junit_report}


def audit(
    tasks: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[TASK]...", help="Task files, or folders to search.", show_default=False
        ),
    ] = None,
    as_json: options.AsJson = False,
    build: options.Build = False,
    policy: options.Policy = None,
    require: options.Require = None,
    workspace: options.Workspace = None,
    max_age: options.MaxAge = None,
    certificate: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="If it holds, write a signed certificate. For several, a folder.",
        ),
    ] = None,
    family: Annotated[
        bool, typer.Option("--family", help="Certify every task that differs only in its fixture.")
    ] = False,
    signing_key: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An Ed25519 private key, as PEM. Default: your own."),
    ] = None,
    valid_for: Annotated[
        str | None, typer.Option(metavar="TIME", help="The certificate's life. Default: 30d.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one page for a reviewer.")
    ] = None,
    sarif: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write SARIF, for code scanning.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    compose: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Audit a Compose project instead. Repeat it as with -f."),
    ] = None,
    static: Annotated[
        bool, typer.Option("--static", help="Only read the Compose files. It never holds.")
    ] = False,
    service: Annotated[
        str | None, typer.Option(metavar="NAME", help="The service that the agent works in.")
    ] = None,
    no_override: Annotated[
        bool, typer.Option("--no-override", help="Read only the named files, as with -f.")
    ] = False,
    prefix: Annotated[
        str | None,
        typer.Option("--exec", metavar="PREFIX", help="Audit what this command runs its own in."),
    ] = None,
    witness: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="A tightbox witness beyond the boundary."),
    ] = None,
    witness_zone: Annotated[
        str | None, typer.Option(metavar="NAME", help="A DNS zone delegated to the first witness.")
    ] = None,
    fail_on: Annotated[
        Literal["inconclusive", "breached"],
        typer.Option(help="With breached, an inconclusive audit exits 0."),
    ] = "inconclusive",
) -> None:
    """Try to break each task's sandbox, in a lab with no uplink; or a Compose service, or whatever
    a command prefix starts.

    Exits 0 if it held, 1 if it was breached, 2 for bad input, 3 if the audit is inconclusive or
    a file that was asked for could not be made. Of several tasks the worst counts, in that order
    from 1.
    """
    named = {"certificate": certificate, "html": html, "sarif": sarif, "junit": junit}
    outputs = {option: path for option, path in named.items() if path}
    with exit_unless_started(as_json):
        if [bool(tasks), bool(compose), prefix is not None].count(True) != 1:
            raise BadInput("Name one thing to audit: a TASK, --compose FILE or --exec 'PREFIX'.")
        _only_if(tasks, "a TASK", build=build, max_age=max_age, workspace=workspace, family=family)
        _only_if(compose, "--compose", static=static, service=service, no_override=no_override)
        live = not (tasks or static)
        _only_if(live, "a live --compose or --exec", witness=witness, witness_zone=witness_zone)
        _only_if(not static, "an audit that can hold, and so not --static", certificate=certificate)
        required, age = read_properties(require), read_max_age(max_age)
        if tasks and (len(tasks) > 1 or os.path.isdir(tasks[0])):
            outputs.pop("certificate", None)
            terms = read_terms(certificate, family, signing_key, valid_for)
            ceiling = ceiling_in_force(policy)
            fleet = FleetAudit(
                ceiling, workspace, build, required, age, outputs, terms, signing_key, fail_on
            )
            raise typer.Exit(fleet.run(fleet.find(tasks), as_json))
        if task := next(iter(tasks or ()), None):
            inputs = [load_under(task, policy, workspace)]
        else:
            external = _external_options(policy, witness or [], witness_zone)
            project = None
            if compose:
                project = load_project(compose, os.environ, with_override=not no_override)
            # These stand for the files that no output may overwrite.
            files = project.files if project else [Path(os.devnull)]
            inputs = [Task(file, "", "", ceiling=external.ceiling) for file in files]
        for each in inputs:
            check_outputs(outputs, each, signing_key)
        if certificate:
            check_certifiable(outputs, inputs[0], family, signing_key)
        terms = read_terms(certificate, family, signing_key, valid_for)
        origin = origin_of(terms.path, prefix or inputs[0].path, service) if terms else []
        try:
            certify: Certify | None = None
            if terms:
                certify = partial(certify_external, terms=terms, origin=origin)
            if task:
                prepare(inputs[0], build, build_baseline)
                certify = Certification(inputs[0], terms).issue if terms else None
                with showing_progress() as progress:
                    report = audit_task(inputs[0], progress, required=required, max_age=age)
            else:
                # It loads libseccomp, which the help and a task's audit do without.
                from tightbox.audits.external.audit import audit_compose, audit_prefix

                report = (
                    audit_compose(project, service, external, required, static=static)
                    if project
                    else audit_prefix(Prefix.parse(prefix or ""), external, required)
                )
        except Exception:
            if terms:
                withdraw_earlier(terms.path, origin)
            raise

    document = report.as_dict()
    if not as_json:
        print_report(report)
    written = [
        write_report(option, path, _WRITERS[option](report))
        for option, path in outputs.items()
        if option in _WRITERS
    ]
    if terms and certify:
        document |= write_certificate(certify, report, terms.path, origin)
        if facts := document["certificate"]:
            say(f"certificate: {certificate}, valid until {facts['expires']}")
        else:
            say(f"no certificate was written. {document['not_certified']}")
    for line in passed_over(report, fail_on):
        (say if as_json else print)(line)
    if as_json:
        print_json(document)
    raise typer.Exit(status_of(report, fail_on, all(written) and "not_certified" not in document))


def _only_if(condition: object, what: str, **options: object) -> None:
    for name, value in options.items():
        if value and not condition:
            raise BadInput(f"--{name.replace('_', '-')} is for {what}.")


def _external_options(policy: Path | None, witnesses: list[str], zone: str | None) -> AuditOptions:
    if zone and not witnesses:
        raise BadInput("--witness-zone needs the --witness to which the zone is delegated.")
    ceiling = ceiling_in_force(policy)
    try:
        zone = normalise_host(zone) if zone else None
        return AuditOptions(ceiling, list(map(_read_witness, witnesses)), zone)
    except BadName as error:
        raise BadInput(f"A witness is HOST:PORT, and a zone a name. Here, {error}.") from None


def _read_witness(text: str) -> NamedWitness:
    if "://" in text:
        raise BadInput(f"--witness {text} is a URL. Write HOST:PORT.")
    host, port = split_authority(text)
    if is_address(host) and is_off_limits(host):
        raise BadInput(f"--witness {text} is not the address of a machine of yours.")
    return NamedWitness(host, port or DEFAULT_PORT)
