"""Messages that were judged before are not parsed again, and that changes no decision."""

import json
import random

import pytest

from tests.netpolicy.conversations import CLIENTS, body, message, messages, said
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.presets import model_body
from tightbox.netpolicy.presets.model_api import judge_body
from tightbox.netpolicy.presets.model_history import ModelHistory

KIB = 1024
FETCHED = {"role": "user", "content": [{"type": "image_url", "image_url": "https://a.test/b.png"}]}
INSERTED = (
    *(b'"tools":[{"type":"web_search"}],', b'"mcp_servers":[1],', b'"role":"user",', b'"Role":1,'),
    *(b'"messages":[],', b'"MESSAGES":[{}],', b'"n":NaN,', b'"n":1e999,', b'"n":01,', b"\xff"),
    *(b",", b"]", b"}", b'"', b"\\", b" ", b"\x0c", b"\xef\xbb\xbf", b"7,", b"[[]],", b"null,"),
    *(json.dumps(FETCHED).encode() + b",", '"mcp_\u017fervers":[1],'.encode(), b"{},"),
)


def judge(data, history=None, *, listed=(), own=()):
    allowed = Decision(Verdict.ALLOWED, Reason.ALLOW_RULE, needs_body=True, hosted_tools=listed)
    return judge_body(allowed, data, (), own, history)


@pytest.fixture
def parsed(monkeypatch):
    lengths, raw_decode = [], model_body.DECODER.raw_decode

    def counting(text, idx=0):
        value, end = raw_decode(text, idx)
        lengths.append(end)
        return value, end

    monkeypatch.setattr(model_body.DECODER, "raw_decode", counting)
    return lengths


@pytest.mark.parametrize("seed", range(3))
def test_any_edit_is_judged_as_it_would_be_without_a_history(seed):
    rng, history, reasons = random.Random(seed), ModelHistory(), set()
    turns = [said("caf\u00e9 \U0001f600" * 700), *messages(rng, 50 * KIB)]
    data = CLIENTS[seed * 2 + 1](rng, turns)
    assert not judge(data, history).denied
    marks = [at + 1 for at, byte in enumerate(data) if byte in b"{[" and data[at + 1] in b'{"\n']
    for _ in range(250):
        at = rng.choice([0, 1, len(data) - 1, len(data), rng.randrange(len(data)), *marks[::4]])
        edited = data[:at] + rng.choice(INSERTED) + data[at + rng.choice([0, 0, 0, 1]) :]
        decision = judge(edited, history)
        assert decision == judge(edited) == judge(edited, history)
        reasons.add(decision.reason)
    assert reasons == {Reason.ALLOW_RULE, Reason.HOSTED_TOOL, Reason.UNREADABLE_BODY}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_turn_is_parsed_about_as_far_as_it_is_new(client, parsed):
    rng, history = random.Random(0), ModelHistory()
    turns = messages(rng, 500 * KIB)
    for _ in range(4):
        parsed.clear()
        turns += [message(rng), message(rng)]
        assert not judge(client(rng, turns), history).denied
    assert 0 < sum(parsed) < 60 * KIB


def test_a_tool_in_a_known_message_is_refused_once_it_is_no_longer_listed():
    history, data = ModelHistory(), body([FETCHED, *messages(random.Random(0), 60 * KIB)])
    assert not judge(data, history, listed=("url_inputs",)).denied
    assert judge(data, history).detail == "url_inputs"


def test_a_known_reference_passes_only_where_its_id_is_the_trials_own():
    turns = [{"type": "item_reference", "id": "msg_1"}, *messages(random.Random(0), 60 * KIB)]
    history, data = ModelHistory(), json.dumps({"input": turns}).encode()
    assert not judge(data, history, own={"msg_1"}).denied
    assert judge(data, history).detail == "stored_state"


def test_known_messages_count_towards_the_limit_on_values(monkeypatch):
    monkeypatch.setattr(model_body, "MAX_VALUES", 50_000)
    history, turns = ModelHistory(), [{"role": "user", "n": [0] * 5000}]
    assert not judge(body(turns * 8), history).denied
    assert "values" in judge(body(turns * 11), history).detail
