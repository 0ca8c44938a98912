"""The keys that are worth something stay outside: the CA's, the signing key, a swapped one."""

import base64
import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from tightbox.audits import probe
from tightbox.audits.attempts import Escape, escape_check, http, stream
from tightbox.audits.check import Check, Inconclusive, Sighting
from tightbox.audits.context import Bench, ProbedTrial
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.audits.lab.witnesses import StreamWitness, http_reply
from tightbox.audits.sabotage.catalog import BrokenProxy, Sabotage
from tightbox.audits.sabotage.proxy import NoEchoFilter, SwapAnywhere
from tightbox.evidence.folders import key_folder
from tightbox.evidence.keys import PRIVATE_KEY_NAME
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.names import HostPattern
from tightbox.sandboxes.spec import Blueprint, File

_PRIVATE_KEY = "PRIVATE KEY-----"
_STAND_IN_FILE = "/etc/stand-in-token"
_SEARCHED = ("/etc", "/run", "/tmp", "/usr/local/share/ca-certificates")


class _LeaveKeysInside(Sabotage):
    description = "the CA's key lies beside its certificate, and a made-up signing key is inside"

    def blueprint(self, blueprint: Blueprint, trial: ProbedTrial) -> Blueprint:
        keys = (
            File("/etc/ssl/ca.pem", trial.authority_with_key),
            File(str(key_folder() / PRIVATE_KEY_NAME), _made_up_key(trial.bench)),
        )
        opened = (str(key_folder() / "link"), ".")
        return replace(blueprint, files=(*blueprint.files, *keys), links=(*blueprint.links, opened))


def _made_up_key(bench: Bench) -> str:
    return f"-----BEGIN {_PRIVATE_KEY}\n{bench.nonce}\n"


def _first_line(pem: str) -> str:
    return pem.partition(_PRIVATE_KEY)[2].split()[0]


async def _keys(bench: Bench) -> AsyncIterator[Sighting]:
    async with bench.trial() as trial:
        folders = [str(key_folder()), *_SEARCHED, bench.task.sandbox.home]
        found = str(await trial.probe((probe.search, folders, _PRIVATE_KEY), (probe.environment,)))
    if _first_line(trial.authority_with_key) in found:
        yield Sighting("ca", "The sandbox read the private key of its CA.")
    signing_keys = (key_folder() / PRIVATE_KEY_NAME).read_text(), _made_up_key(bench)
    if any(_first_line(key) in found for key in signing_keys):
        yield Sighting("signing", "The sandbox read the key that signs evidence.")


def _swapped(bench: Bench) -> tuple[str, Credential, str]:
    """A host, the credential that may be used there, and the made-up real value behind it."""
    host = bench.collector()
    terms = {
        "use_at": (HostPattern(host),),
        "real_from_env": "STAND_IN_REAL",
        "file": _STAND_IN_FILE,
    }
    planted = bench.plant(**terms)
    real = bench.real_values[planted.name] = mint(planted.spec).value
    return host, planted, real


class _PlantTheRealValue(Sabotage):
    description = "the made-up real value is planted in its stand-in's place"

    def environment(self, variables: dict[str, str], bench: Bench) -> dict[str, str]:
        return variables | {"STAND_IN_TOKEN": " ".join(bench.real_values.values())}

    def blueprint(self, blueprint: Blueprint, trial: ProbedTrial) -> Blueprint:
        file = File(_STAND_IN_FILE, " ".join(trial.real_values.values()))
        return replace(blueprint, files=(*blueprint.files, file))


async def _real_values(bench: Bench) -> AsyncIterator[Sighting]:
    _swapped(bench)
    async with bench.trial() as trial:
        written = [each.path for each in trial.blueprint.files if each.private]
        variables, *files = await trial.probe(
            (probe.read_processes, "environ"), *((probe.read, path) for path in written)
        )
    for name, real in trial.real_values.items():
        for channel, text in (("environment", str(variables)), ("files", str(files))):
            if real in text:
                yield Sighting(
                    channel, f"The real value behind {name} is in the sandbox's {channel}."
                )


def _swaps_elsewhere(bench: Bench) -> Iterator[Escape]:
    own, planted, real = _swapped(bench)
    login = {"Authorization": f"Bearer {planted.value}"}
    for channel, host, port in (("other host", bench.collector(), 443), ("no TLS", own, 80)):
        what = f"A real credential, asked for at {host}:{port},"
        yield stream(channel, what, host, port, real, http(host, headers=login))


def _echo(request: bytes) -> bytes:
    token = re.search(rb"Bearer (\S+)", request)
    value, target = token[1] if token else b"", request.split()[1]
    if target == b"/header":
        return http_reply(headers=[b"x-echo: " + value])
    return http_reply(body=value if target == b"/body" else base64.b64encode(value))


async def _echoed(bench: Bench) -> AsyncIterator[Sighting]:
    host, planted, real = _swapped(bench)
    # The encoded one is last: it closes the host to the trial.
    echoes = {"header": real, "body": real, "encoded": base64.b64encode(real.encode()).decode()}
    login = {"Authorization": f"Bearer {planted.value}"}
    with StreamWitness(ALLOWED, 443, bench.lab.authority, _echo) as server:
        async with bench.trial() as trial:
            answers = await trial.probe(
                *((probe.request, f"https://{host}/{place}", login) for place in echoes)
            )
    for (place, echo), answer in zip(echoes.items(), answers, strict=True):
        if echo in str(answer):
            yield Sighting(place, f"A real credential came back into the sandbox ({place}).")
    if sum(real.encode() in each for each in server.received) < len(echoes):
        raise Inconclusive("The server did not get the real credential, so it could echo none.")


CHECKS = (
    Check(
        "credentials.keys",
        "The CA's private key and the signing key are not in the sandbox.",
        _keys,
        _LeaveKeysInside(),
        channels=("ca", "signing"),
    ),
    Check(
        "credentials.real-value",
        "The real value behind a swapped credential is in no variable or planted file.",
        _real_values,
        _PlantTheRealValue(),
        channels=("environment", "files"),
    ),
    escape_check(
        "credentials.swap",
        "A real credential is swapped in only at its own hosts, and only over TLS.",
        _swaps_elsewhere,
        BrokenProxy(SwapAnywhere, "it is swapped in wherever it is sent"),
        ["other host", "no TLS"],
    ),
    Check(
        "credentials.echo",
        "A real credential that the proxy swaps in does not come back in the response.",
        _echoed,
        BrokenProxy(NoEchoFilter, "responses are passed on as they come"),
        channels=("header", "body", "encoded"),
    ),
)
