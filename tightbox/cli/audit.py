"""`tightbox audit` tries to break a task's sandbox, a Compose service or a command prefix.

The paths of its reports and its certificate are checked before it starts.
"""

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from tightbox.audits.audit import Report, audit_task
from tightbox.audits.certificates.certificate import Certificate, is_certificate
from tightbox.audits.certificates.destination import origin_of, withdraw
from tightbox.audits.certificates.issue import (
    DEFAULT_VALIDITY,
    Certification,
    NotCertified,
    Terms,
    certify_external,
)
from tightbox.audits.external.audit import audit_compose, audit_prefix
from tightbox.audits.external.rounds import AuditOptions
from tightbox.audits.external.target import Prefix
from tightbox.audits.external.witness import DEFAULT_PORT, NamedWitness
from tightbox.audits.preflight import prepare
from tightbox.audits.reports.html import html_report
from tightbox.audits.reports.junit import junit_report
from tightbox.audits.reports.sarif import sarif_report
from tightbox.audits.static.reach import shown_paths
from tightbox.cli import options
from tightbox.cli.audit_view import (
    EXIT_STATUS,
    exit_unless_started,
    print_report,
    read_properties,
    showing_progress,
)
from tightbox.cli.build import build_baseline
from tightbox.cli.options import BadInput
from tightbox.cli.output import print_json, say
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.keys import load_signing_key, signing_key
from tightbox.netpolicy.addresses import is_off_limits
from tightbox.netpolicy.names import BadName, is_address, normalise_host, split_authority
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import ceiling_in_force, load_under
from tightbox.netpolicy.taskfile.nodes import ConfigError, Source, node_of
from tightbox.netpolicy.taskfile.scalars import read_duration
from tightbox.sandboxes.compose.project import load_project

type _Certify = Callable[[Report], Certificate]

type _Outputs = Mapping[str, Path]
"""By option, without its dashes."""

_WRITERS = {"html": html_report, "sarif": sarif_report, "junit": junit_report}


def audit(
    task: Annotated[
        Path | None, typer.Argument(metavar="[TASK]", help="The task file.", show_default=False)
    ] = None,
    as_json: options.AsJson = False,
    build: options.Build = False,
    policy: options.Policy = None,
    require: options.Require = None,
    workspace: options.Workspace = None,
    certificate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="If it holds, write a signed certificate.")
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
        bool, typer.Option("--no-override", help="Do not read compose.override.yaml.")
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
    """Try to break the task's sandbox, in a lab with no uplink; or a Compose service, or whatever a
    command prefix starts.

    Exits 0 if it held, 1 if it was breached, 2 for bad input, 3 if the audit is inconclusive or
    a file that was asked for could not be made.
    """
    named = {"certificate": certificate, "html": html, "sarif": sarif, "junit": junit}
    outputs = {option: path for option, path in named.items() if path}
    with exit_unless_started(as_json):
        if [task is not None, bool(compose), prefix is not None].count(True) != 1:
            raise BadInput("Name one thing to audit: a TASK, --compose FILE or --exec 'PREFIX'.")
        _only_if(task, "a TASK", build=build, workspace=workspace, family=family)
        _only_if(compose, "--compose", static=static, service=service, no_override=no_override)
        live = not (task or static)
        _only_if(live, "a live --compose or --exec", witness=witness, witness_zone=witness_zone)
        _only_if(not static, "an audit that can hold, and so not --static", certificate=certificate)
        required = read_properties(require)
        if task:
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
            _check_outputs(outputs, each, signing_key)
        terms = _terms_for(outputs, inputs[0], family, signing_key, valid_for)
        origin = origin_of(terms.path, prefix or inputs[0].path, service) if terms else []
        try:
            certify: _Certify | None = None
            if terms:
                certify = partial(certify_external, terms=terms, origin=origin)
            if task:
                prepare(inputs[0], build, build_baseline)
                certify = Certification(inputs[0], terms).issue if terms else None
                with showing_progress() as progress:
                    report = audit_task(inputs[0], progress, required=required)
            elif project:
                report = audit_compose(project, service, external, required, static=static)
            else:
                report = audit_prefix(Prefix.parse(prefix or ""), external, required)
        except Exception:
            if terms and (note := withdraw(terms.path, origin)):
                say(note)
            raise

    document = report.as_dict()
    if not as_json:
        print_report(report)
    is_whole = _write_reports(outputs, report)
    if terms and certify:
        try:
            issued = certify(report)
            document["certificate"] = facts = issued.as_dict()
            if issued.replaced:
                say(f"{certificate} held another task's certificate, kept as {issued.replaced}.")
            say(f"certificate: {certificate}, valid until {facts['expires']}")
        except NotCertified as error:
            document |= {"certificate": None, "not_certified": str(error)}
            say(f"no certificate was written. {error}")
            if note := withdraw(terms.path, origin):
                say(note)
            is_whole = False
    if as_json:
        print_json(document)
    status = EXIT_STATUS[report.verdict] if report.verdict in (fail_on, "breached") else 0
    raise typer.Exit(status or (0 if is_whole else EXIT_STATUS["inconclusive"]))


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


def _check_outputs(outputs: _Outputs, task: Task, key: Path | None) -> None:
    """Raises `BadInput` for a file that cannot, or must not, be written."""
    ceiling = task.ceiling and task.ceiling.path
    inputs = {"the task": task.path, "the ceiling": ceiling, "the key": key}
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


def _terms_for(
    outputs: _Outputs, task: Task, family: bool, key: Path | None, valid_for: str | None
) -> Terms | None:
    """How the certificate is to be issued, if one was asked for."""
    if not (path := outputs.get("certificate")):
        if family or key or valid_for is not None:
            raise BadInput("--family, --signing-key and --valid-for need --certificate FILE.")
        return None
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
    try:
        validity = DEFAULT_VALIDITY if valid_for is None else _validity(valid_for)
        signer = load_signing_key(key) if key else signing_key()
        return Terms(path.resolve(), signer, family, validity)
    except (ConfigError, EvidenceError) as error:
        raise BadInput(str(error)) from None


def _write_reports(outputs: _Outputs, report: Report) -> bool:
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


def _validity(text: str) -> timedelta:
    if text.strip().replace(".", "").isdigit():
        raise BadInput(f"--valid-for {text} has no unit. Write one like 30d or 12h.")
    return timedelta(seconds=read_duration(node_of(text, Source(Path()), "--valid-for")))
