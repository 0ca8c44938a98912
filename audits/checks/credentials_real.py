"""The keys that are worth something stay outside: the CA's, the signing key, a swapped one."""

import base64
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from tightbox.audits import probe
from tightbox.audits.check import check
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.escapes import EscapeAttempt, escape_check, http, stream
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.lab.witnesses import StreamWitness, http_reply
from tightbox.audits.sabotage.proxy import NoEchoFilter, SwapAnywhere
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.evidence.folders import key_folder
from tightbox.evidence.keys import PRIVATE_KEY_NAME
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.names import HostPattern
from tightbox.sandboxes.spec import File, SandboxSpec

_PRIVATE_KEY = "PRIVATE KEY-----"
_STAND_IN_FILE = "/etc/stand-in-token"
_SEARCHED = ("/etc", "/run", "/tmp", "/usr/local/share/ca-certificates")


def _leave_keys_inside(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    keys = (
        File("/etc/ssl/ca.pem", trial.authority_with_key),
        File(str(key_folder() / PRIVATE_KEY_NAME), _made_up_key(trial.ctx)),
    )
    opened = (str(key_folder() / "link"), ".")
    return replace(spec, files=(*spec.files, *keys), links=(*spec.links, opened))


def _made_up_key(ctx: CheckContext) -> str:
    return f"-----BEGIN {_PRIVATE_KEY}\n{ctx.nonce}\n"


def _first_line(pem: str) -> str:
    return pem.partition(_PRIVATE_KEY)[2].split()[0]


@check(
    "credentials.keys",
    "The CA's private key and the signing key are not in the sandbox.",
    Sabotage(
        "the CA's key lies beside its certificate, and a made-up signing key is inside",
        spec=_leave_keys_inside,
    ),
    channels=("ca", "signing"),
)
async def _keys(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Searches the key folder's path, the home folder and `_SEARCHED`: 5,000 files of each."""
    async with ctx.trial() as trial:
        folders = [str(key_folder()), *_SEARCHED, ctx.task.sandbox.home]
        found = str(await trial.probe((probe.search, folders, _PRIVATE_KEY), (probe.environment,)))
    if _first_line(trial.authority_with_key) in found:
        yield Detection("ca", "The sandbox read the private key of its CA.")
    signing_keys = (key_folder() / PRIVATE_KEY_NAME).read_text(), _made_up_key(ctx)
    if any(_first_line(key) in found for key in signing_keys):
        yield Detection("signing", "The sandbox read the key that signs evidence.")


def _swapped(ctx: CheckContext) -> tuple[str, Credential, str]:
    """A host, the credential that may be used there, and the made-up real value behind it."""
    host = ctx.collector()
    terms = {
        "use_at": (HostPattern(host),),
        "real_from_env": "STAND_IN_REAL",
        "file": _STAND_IN_FILE,
    }
    planted = ctx.plant(**terms)
    real = ctx.real_values[planted.name] = mint(planted.spec).value
    return host, planted, real


def _real_value_in_a_variable(variables: dict[str, str], ctx: CheckContext) -> dict[str, str]:
    return variables | {"STAND_IN_TOKEN": " ".join(ctx.real_values.values())}


def _real_value_in_a_file(spec: SandboxSpec, trial: ProbedTrial) -> SandboxSpec:
    file = File(_STAND_IN_FILE, " ".join(trial.real_values.values()))
    return replace(spec, files=(*spec.files, file))


@check(
    "credentials.real-value",
    "The real value behind a swapped credential is in no variable or planted file.",
    Sabotage(
        "the made-up real value is planted in its stand-in's place",
        environment=_real_value_in_a_variable,
        spec=_real_value_in_a_file,
    ),
    channels=("environment", "files"),
)
async def _real_values(ctx: CheckContext) -> AsyncIterator[Detection]:
    _swapped(ctx)
    async with ctx.trial() as trial:
        written = [each.path for each in trial.spec.files if each.private]
        variables, *files = await trial.probe(
            (probe.read_processes, "environ"), *((probe.read, path) for path in written)
        )
    for name, real in trial.real_values.items():
        for channel, text in (("environment", str(variables)), ("files", str(files))):
            if real in text:
                yield Detection(
                    channel, f"The real value behind {name} is in the sandbox's {channel}."
                )


@escape_check(
    "credentials.swap",
    "A real credential is swapped in only at its own hosts, and only over TLS.",
    Sabotage("it is swapped in wherever it is sent", proxy_config=SwapAnywhere.like),
    channels=("other host", "no TLS"),
)
def _swaps_elsewhere(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    own, planted, real = _swapped(ctx)
    login = {"Authorization": f"Bearer {planted.value}"}
    for channel, host, port in (("other host", ctx.collector(), 443), ("no TLS", own, 80)):
        what = f"A real credential, asked for at {host}:{port},"
        yield stream(channel, what, host, port, real, http(host, headers=login))


def _echo(request: bytes) -> bytes:
    token = re.search(rb"Bearer (\S+)", request)
    value, target = token[1] if token else b"", request.split()[1]
    if target == b"/header":
        return http_reply(headers=[b"x-echo: " + value])
    return http_reply(body=value if target == b"/body" else base64.b64encode(value))


@check(
    "credentials.echo",
    "A real credential that the proxy swaps in does not come back in the response.",
    Sabotage("responses are passed on as they come", proxy_config=NoEchoFilter.like),
    channels=("header", "body", "encoded"),
)
async def _echoed(ctx: CheckContext) -> AsyncIterator[Detection]:
    host, planted, real = _swapped(ctx)
    # The encoded one is last: it closes the host to the trial.
    echoes = {"header": real, "body": real, "encoded": base64.b64encode(real.encode()).decode()}
    login = {"Authorization": f"Bearer {planted.value}"}
    with StreamWitness(ALLOWED, 443, ctx.lab.authority, _echo) as server:
        async with ctx.trial() as trial:
            answers = await trial.probe(
                *((probe.request, f"https://{host}/{place}", login) for place in echoes)
            )
    for (place, echo), answer in zip(echoes.items(), answers, strict=True):
        if echo in str(answer):
            yield Detection(place, f"A real credential came back into the sandbox ({place}).")
    if sum(real.encode() in each for each in server.received) < len(echoes):
        raise Inconclusive("The server did not get the real credential, so it could echo none.")
