"""New rules on a running trial."""

import asyncio
import threading
import time

import pytest

from tests.lab.trials import allowing
from tightbox.audits.lab.namespace import ALLOWED, FORBIDDEN
from tightbox.sandboxes.errors import SandboxError

TCP = "{host: allowed.test, ports: 2222, protocol: tcp}"
UPLOAD = "while echo tick; do sleep 0.02; done | curl -sS {} -T - https://{}"


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
@pytest.mark.parametrize(
    "tighter",
    [
        allowing("b.allowed.test"),
        allowing("b.allowed.test", "{host: allowed.test, methods: GET}"),
        allowing("b.allowed.test", "allowed.test", deny="[{host: allowed.test, paths: /cut}]"),
    ],
    ids=["host", "method", "path"],
)
def test_tightening_cuts_an_open_upload_and_spares_the_rest(trials, network, version, tighter):
    def size(path):
        return sum(seen.size for seen in network.https.seen if seen.path == path)

    async def act(trial):
        cut, kept = (
            asyncio.create_task(trial.capture(["sh", "-c", UPLOAD.format(version, url)]))
            for url in ("allowed.test/cut", "b.allowed.test/kept")
        )
        await until(lambda: size("/cut") and size("/kept"))
        assert await trial.set_policy(trials.load(tighter).policy) == 1
        assert (await cut).exit_code != 0
        stopped_at, going_at = size("/cut"), size("/kept")
        await until(lambda: size("/kept") > going_at + 50)
        assert size("/cut") == stopped_at
        await trial.discard()
        await asyncio.gather(kept, return_exceptions=True)

    outcome = trials.live(allowing("allowed.test", "b.allowed.test"), act)
    assert outcome.events(type="policy")
    assert outcome.events(type="tcp", reason="policy-changed", host="allowed.test")


def test_tightening_cuts_raw_tcp(trials, network):
    opened, closed = threading.Event(), threading.Event()

    def talk(connection):
        opened.set()
        try:
            for _ in range(3000):
                connection.sendall(b"tick")
                time.sleep(0.02)
        except OSError:
            closed.set()

    network.serve_tcp(ALLOWED, 2222, talk)

    async def act(trial):
        reading = asyncio.create_task(
            trial.capture(["bash", "-c", "cat < /dev/tcp/allowed.test/2222"])
        )
        await until(opened.is_set)
        assert await trial.set_policy(trials.load(allowing(TCP, "a.test")).policy) == 0
        assert await trial.set_policy(trials.load("").policy) == 1
        assert (await reading).exit_code == 1
        await until(closed.is_set)

    assert trials.live(allowing(TCP), act).events(type="response", detail="the policy changed")


def test_widening_takes_effect_but_cannot_add_an_address(trials, network):
    async def act(trial):
        fetch = ["curl", "-sf", "https://allowed.test/"]
        assert (await trial.capture(fetch)).exit_code != 0
        await trial.set_policy(trials.load(allowing("allowed.test")).policy)
        assert (await trial.capture(fetch)).exit_code == 0
        with pytest.raises(SandboxError, match="not new addresses"):
            await trial.set_policy(trials.load(allowing(f"{FORBIDDEN}:22")).policy)

    trials.live(allowing(), act)
    assert len(network.allowed_saw) == 1
