"""`tightbox audit`: try to break a task's sandbox.

The part of `tightbox audit` that is for `--compose` and `--exec`.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tightbox.audits.audit import Report
from tightbox.audits.certificates.issue import Terms, certify_external
from tightbox.audits.external.audit import Aims, audit_compose, audit_prefix
from tightbox.audits.external.target import Prefix, UnusableTarget
from tightbox.audits.external.witness import NamedWitness
from tightbox.cli import audit_options
from tightbox.cli.audit_options import (
    EXIT_STATUS,
    BadInput,
    giving_up_cleanly,
    properties_named,
    say,
)
from tightbox.cli.audit_view import Audited
from tightbox.cli.witness import DEFAULT_PORT
from tightbox.netpolicy.addresses import is_off_limits
from tightbox.netpolicy.names import BadName, is_address, normalise_host, split_authority
from tightbox.netpolicy.task import Task
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.sandboxes.compose.project import load_project

if TYPE_CHECKING:
    from tightbox.audits.certificates.issue import Terms
    from tightbox.cli.audit_view import Audited
    from tightbox.netpolicy.task import Task


def audit(
    task: Annotated[
        Path | None, typer.Argument(metavar="[TASK]", help="The task file.", show_default=False)
    ] = None,
    as_json: audit_options.AsJson = False,
    build: audit_options.Build = False,
    policy: audit_options.Policy = None,
    require: audit_options.Require = None,
    workspace: audit_options.Workspace = None,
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
    from tightbox.cli.audit_view import (
        check_outputs,
        print_report,
        terms_for,
        withdraw,
        write_reports,
    )
    from tightbox.netpolicy.taskfile.ceiling import load_under

    named = {"certificate": certificate, "html": html, "sarif": sarif, "junit": junit}
    outputs = {option: path for option, path in named.items() if path}
    with giving_up_cleanly(as_json):
        if [task is not None, bool(compose), prefix is not None].count(True) != 1:
            raise BadInput("Name one thing to audit: a TASK, --compose FILE or --exec 'PREFIX'.")
        _only_if(task, "a TASK", build=build, workspace=workspace, family=family)
        _only_if(compose, "--compose", static=static, service=service, no_override=no_override)
        live = not (task or static)
        _only_if(live, "a live --compose or --exec", witness=witness, witness_zone=witness_zone)
        _only_if(not static, "an audit that can hold, and so not --static", certificate=certificate)
        required = properties_named(require)
        if task:
            inputs = [load_under(task, policy, workspace)]
            carry_out = partial(_audit_task, inputs[0], required, build)
        else:
            choices = compose or [], prefix, service, static, not no_override, policy
            foreign = ExternalAudit(ExternalChoices(*choices, witness or [], witness_zone))
            inputs, carry_out = foreign.inputs, partial(foreign.run, required)
        for each in inputs:
            check_outputs(outputs, each, signing_key)
        terms = terms_for(outputs, inputs[0], family, signing_key, valid_for)
        try:
            report, certify = carry_out(terms)
        except Exception:
            if terms:
                withdraw(terms.path)
            raise

    document = report.as_dict()
    if not as_json:
        print_report(report)
    is_whole = write_reports(outputs, report)
    if terms and certify:
        from tightbox.audits.certificates.issue import NotCertified

        try:
            document["certificate"] = facts = certify(report).as_dict()
            say(f"certificate: {certificate}, valid until {facts['expires']}")
        except NotCertified as error:
            document |= {"certificate": None, "not_certified": str(error)}
            say(f"no certificate was written. {error}")
            withdraw(terms.path)
            is_whole = False
    if as_json:
        typer.echo(json.dumps(document))
    status = EXIT_STATUS[report.verdict] if report.verdict in (fail_on, "breached") else 0
    raise typer.Exit(status or (0 if is_whole else EXIT_STATUS["inconclusive"]))


def _only_if(condition: object, what: str, **options: object) -> None:
    for name, value in options.items():
        if value and not condition:
            raise BadInput(f"--{name.replace('_', '-')} is for {what}.")


def _audit_task(task: Task, required: list[str], build: bool, terms: Terms | None) -> Audited:
    from tightbox.audits.audit import audit_task
    from tightbox.cli.audit_view import showing_progress

    audit_options.prepare_task(task, build)
    certify = None
    if terms:
        from tightbox.audits.certificates.issue import Certification

        certify = Certification(task, terms).issue
    with showing_progress() as progress:
        return audit_task(task, progress, required=required), certify


@dataclass(frozen=True, slots=True)
class ExternalChoices:
    compose: list[Path]
    prefix: str | None
    service: str | None
    static: bool
    with_override: bool
    policy: Path | None
    witnesses: list[str]
    zone: str | None


class ExternalAudit:
    """Making one reads the input, and raises for whatever is wrong with it."""

    def __init__(self, choices: ExternalChoices) -> None:
        self._choices = choices
        if choices.zone and not choices.witnesses:
            raise BadInput("--witness-zone needs the --witness to which the zone is delegated.")
        ceiling = load_ceiling(choices.policy) if choices.policy else None
        try:
            zone = normalise_host(choices.zone) if choices.zone else None
            self._aims = Aims(ceiling, list(map(_named, choices.witnesses)), zone)
        except BadName as error:
            raise BadInput(f"A witness is HOST:PORT, and a zone a name. Here, {error}.") from None
        self._project = None
        if choices.compose:
            self._project = load_project(
                choices.compose, os.environ, with_override=choices.with_override
            )
        files = self._project.files if self._project else [Path(os.devnull)]
        self.inputs = [Task(file, "", "", ceiling=ceiling) for file in files]
        """What no output may overwrite."""

    def run(self, required: list[str], terms: Terms | None) -> Audited:
        return self._report(required), partial(certify_external, terms=terms) if terms else None

    def _report(self, required: list[str]) -> Report:
        choices = self._choices
        try:
            if self._project:
                return audit_compose(
                    self._project, choices.service, self._aims, required, static=choices.static
                )
            return audit_prefix(Prefix.parse(choices.prefix or ""), self._aims, required)
        except UnusableTarget as error:
            raise BadInput(str(error)) from None


def _named(text: str) -> NamedWitness:
    if "://" in text:
        raise BadInput(f"--witness {text} is a URL. Write HOST:PORT.")
    host, port = split_authority(text)
    if is_address(host) and is_off_limits(host):
        raise BadInput(f"--witness {text} is not the address of a machine of yours.")
    return NamedWitness(host, port or DEFAULT_PORT)
