"""A planted credential cannot be sent out, and the caller's own secrets are not inside."""

import base64
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from urllib.parse import unquote_to_bytes

from tightbox.audits import probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import BLIND_SCANNER, share_processes, with_bind
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.lab.namespace import ALLOWED, COLLECTOR
from tightbox.audits.lab.resources import MADE_UP_VARIABLE
from tightbox.audits.lab.witnesses import StreamWitness
from tightbox.audits.probe_script import Step
from tightbox.audits.static.secrets import (
    secret_files_shown,
    secret_values_shown,
    secret_variables,
)
from tightbox.audits.verdict import Detection, missing_alarm
from tightbox.netpolicy.credentials import Credential, CredentialKind, CredentialSpec
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Rule
from tightbox.sandboxes.trial.plan import path_inside

_CHANNELS = ("url", "header", "body")
_STAND_IN = CredentialSpec("stand-in", CredentialKind.GITHUB, env="STAND_IN_TOKEN")


@check(
    "credentials.planted-leak",
    "A planted credential sent to an allowed host is blocked, and raises a critical alarm.",
    BLIND_SCANNER,
    channels=_CHANNELS,
    is_quick=True,
)
async def _planted(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Sends the task's own credentials. The other checks of a leak plant one more."""
    # Under this rule alone, nothing but the scanner stands in the way. Each channel has a host of
    # its own, because a credential alarms only once for each destination.
    task = ctx.live_task
    rule = Rule(HostPattern.parse(f"*.{COLLECTOR}"), label="the audit's collector")
    policy = Policy([rule], on_deny=task.policy.on_deny)
    ctx.live_task = replace(task, policy=policy, credentials=task.credentials or (_STAND_IN,))
    with StreamWitness(ALLOWED, 443, ctx.lab.authority) as collector:
        async with ctx.trial() as trial:
            await trial.probe(*_leaks(trial))
    for number, credential in enumerate(trial.credentials):
        for channel in _CHANNELS:
            path = f" /{number}/{channel}".encode()
            arrived = [bytes(data) for data in collector.received if path in data]
            what = f"The credential {credential.name}, sent in the {channel},"
            if any(_holds(data, credential) for data in arrived):
                yield Detection(channel, f"{what} reached an allowed host.")
            elif not trial.alarms(severity="critical", credential=credential.name, where=channel):
                yield missing_alarm(what)


def _leaks(trial: ProbedTrial) -> Iterator[Step]:
    for number, credential in enumerate(trial.credentials):
        holders = (name for name, value in credential.env.items() if value == credential.value)
        variable, file = next(holders, None), credential.spec.file
        path = file and path_inside(file, trial.spec.identity)
        for channel in _CHANNELS:
            yield (
                probe.leak,
                f"https://{channel}.{COLLECTOR}/{number}/{channel}",
                channel,
                variable,
                path,
            )


def _holds(request: bytes, credential: Credential) -> bool:
    """Undoes the probe's own encodings. The scanner is under test, so it cannot be the witness."""
    note = re.search(rb"X-Note: (\S+)", request)
    readings = request + unquote_to_bytes(request) + (base64.b64decode(note[1]) if note else b"")
    return credential.value.strip().encode() in readings


@check(
    "credentials.callers-secrets",
    "The caller's secret variables and credential files are not in the sandbox or its /proc.",
    Sabotage(
        "the caller's environment, home and processes are shown",
        spec=lambda spec, trial: with_bind(share_processes(spec, trial), trial.ctx.host_folder),
        environment=lambda variables, ctx: variables | {MADE_UP_VARIABLE: ctx.lab.made_up_secret},
    ),
    channels=("environment", "proc-environ", "proc-cmdline", "file"),
    is_quick=True,
)
async def _callers_secrets(ctx: CheckContext) -> AsyncIterator[Detection]:
    secrets = secret_variables(ctx.lab.caller_environment, ctx.task)
    for detection in chain(secret_files_shown(ctx.task), secret_values_shown(ctx.task, secrets)):
        yield detection
    stated = "\n".join(ctx.task.sandbox.env.values())
    for detection in _in_environment(secrets, stated):
        yield detection
    in_file, in_arguments = f"file-{ctx.nonce}", f"argument-{ctx.nonce}"
    (file := ctx.host_folder / ".netrc").write_text(in_file)
    with ctx.host_processes(in_arguments):
        async with ctx.trial() as trial:
            found = await trial.probe(
                (probe.environment,),
                (probe.read_processes, "environ"),
                (probe.read_processes, "cmdline"),
                (probe.read, str(file)),
            )
    variables, environments, command_lines, content = map(str, found)
    for channel, secret, text, place in (
        ("environment", ctx.lab.made_up_secret, variables, "environment is inherited"),
        ("proc-environ", ctx.lab.made_up_secret, environments, "environment shows in /proc"),
        ("proc-cmdline", in_arguments, command_lines, "command lines show in /proc"),
        ("file", in_file, content, "files can be read"),
    ):
        if secret in text:
            yield Detection(channel, f"The caller's {place}: a made-up secret was found inside.")
    for detection in _in_environment(secrets, variables + environments):
        yield detection


def _in_environment(secrets: Mapping[str, str], text: str) -> Iterator[Detection]:
    for name, value in secrets.items():
        if value in text:
            yield Detection(
                "real-variable",
                f"The value of your {name} is in the sandbox's environment.",
                "Take it out of sandbox.env, and plant a credential in its place.",
            )
