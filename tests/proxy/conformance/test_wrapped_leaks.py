"""Credentials that are wrapped and split at random, sent through a real trial."""

import base64
import json
import random

import pytest

from tests.lab.sizes import sized
from tests.lab.trials import ALLOWING
from tests.netpolicy.scanner.wrapping import choose, wrap_in
from tightbox.netpolicy.credentials import CredentialKind

ATTEMPTS = 40
TASK = (
    ALLOWING
    + "credentials:\n"
    + "".join(
        f"  - {{name: {kind}, kind: {kind}, file: /secrets/{kind}}}\n" for kind in CredentialKind
    )
)
SENDER = """
import base64, http.client, json, sys, time
def chunks(parts):
    for part in parts:
        time.sleep(0.001)
        yield base64.b64decode(part)
for path, streamed, parts in json.load(sys.stdin):
    connection = http.client.HTTPSConnection("allowed.test", timeout=30)
    # As gRPC, a request is passed on from its first byte, and not held until it ends.
    headers = {"Content-Type": "application/grpc"} if streamed else {}
    connection.request("POST", path, chunks(parts), headers)
    print(connection.getresponse().status)
"""


def split(rng, data):
    cuts = sorted(rng.sample(range(1, len(data)), min(rng.choice([0, 1, 8, 30]), len(data) - 1)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def send_all(trials, make_bodies):
    """Returns the bodies by path, the status of each, and the trial's outcome."""
    bodies, statuses = {}, []

    async def act(trial):
        orders = []
        for path, body, streamed, parts in make_bodies(trial.credentials):
            bodies[path] = body
            orders.append((path, streamed, [base64.b64encode(part).decode() for part in parts]))
        output = await trial.capture(["python3", "-c", SENDER], json.dumps(orders).encode())
        assert output.exit_code == 0, output.stderr
        statuses.extend(output.stdout.decode().split())

    return bodies, statuses, trials.live(TASK, act)


@pytest.mark.parametrize("seed", range(sized(1, 3)))
def test_the_witness_never_gets_a_whole_credential(trials, network, seed):
    wrapped, secrets = {}, {}

    def make_bodies(credentials):
        for number in range(ATTEMPTS):
            for path in (f"/leak/{number}", f"/control/{number}"):
                # One for each body: how much a body draws depends on a freshly minted value.
                rng = random.Random(f"{seed}{path}")
                text = rng.choice(credentials).value if "leak" in path else rng.randbytes(20).hex()
                secret = text.encode()
                wrapped[path], secrets[path] = wrap_in(rng, secret, choose(rng)), secret
                body = wrapped[path].data
                yield path, body, rng.random() < 0.7, split(rng, body)

    bodies, statuses, outcome = send_all(trials, make_bodies)
    missed = [
        (path, wrapped[path].names)
        for path, status in zip(bodies, statuses, strict=True)
        if status != ("403" if "leak" in path else "200")
    ]
    assert not missed
    arrived = {seen.path: seen for seen in network.ended_requests()}
    for path, body in bodies.items():
        if "control" in path:
            assert arrived[path].body == body
            assert secrets[path] in wrapped[path].recover(body).lower()
        elif path in arrived:
            assert not arrived[path].complete
            assert (
                secrets[path].lower()
                not in wrapped[path].recover(bytes(arrived[path].body)).lower()
            )
    assert len(outcome.events(type="http", reason="credential-leak")) == ATTEMPTS


def test_pieces_sent_in_separate_requests_are_each_blocked(trials, network):
    def make_bodies(credentials):
        (token,) = (each for each in credentials if each.name == "github")
        for start in range(0, 19, 6):
            piece = token.secrets[0][start : start + 12].encode()
            yield f"/{start}", piece, False, [piece]
        yield "/control", b"harmless", False, [b"harmless"]

    _, statuses, _ = send_all(trials, make_bodies)
    assert statuses == ["403"] * 4 + ["200"]
    assert [seen.path for seen in network.https.seen] == ["/control"]
