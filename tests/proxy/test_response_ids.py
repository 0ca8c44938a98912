"""A trial can refer to what a model's provider stored for it, and to nothing of another trial's."""

import gzip
import json

import pytest

from tests.lab.boxes import events, output
from tests.lab.trials import allowing
from tightbox.proxy.response_ids import IdReader, OwnIds

ECHO = {"id": "resp_other", "output": [{"id": "resp_other"}]}
RESPONSE = {
    "metadata": ECHO,
    "id": "resp_1",
    "output": [{"id": "msg_1", "content": [{"text": f"\ndata: {json.dumps({'item': ECHO})}\n"}]}],
}
EVENTS = [
    {"type": "response.created", "response": RESPONSE | {"output": []}},
    {"type": "response.output_item.added", "item": RESPONSE["output"][0]},
]
STREAM = "".join(f"event: a\r\ndata: {json.dumps(event)}\r\n\r\n" for event in EVENTS)


def read(data, size, codings=()):
    reader = IdReader(own := OwnIds(), codings)
    for start in range(0, len(data), size):
        reader.feed(data[start : start + size])
    return reader, own


@pytest.mark.parametrize("size", [1, 7, 10_000])
@pytest.mark.parametrize("codings", [[], ["gzip"]])
@pytest.mark.parametrize("text", [json.dumps(RESPONSE, indent=1), STREAM], ids=["json", "events"])
def test_only_the_providers_own_ids_count(text, codings, size):
    reader, own = read(gzip.compress(text.encode()) if codings else text.encode(), size, codings)
    if size > len(text):
        assert "msg_1" in own
    reader.feed(b"", last=True)
    assert ["resp_1" in own, "msg_1" in own, "resp_other" in own] == [True, True, False]


def test_a_huge_answer_still_gives_its_id():
    image = "A" * 5_000_000
    assert "resp_1" in read(json.dumps({"id": "resp_1", "image": image}).encode(), 65536)[1]
    assert "msg_1" in read(f"data: {image}\n{STREAM}".encode(), 65536)[1]


@pytest.mark.parametrize(
    "data", [b"{" * 99_999 + b"}", b'data: ["id"]\n', b'{"id": [], "output": 1}']
)
@pytest.mark.parametrize("codings", [[], ["br"], ["compress"]])
def test_a_broken_answer_gives_nothing(data, codings):
    reader, own = read(data, 50_000, codings)
    reader.feed(b"", last=True)
    assert "id" not in own


def test_a_trial_that_used_its_own_response_can_be_replayed(boxes, network, tmp_path):
    network.https.routes["/v1/responses"] = lambda to, _: to.reply(json.dumps(RESPONSE).encode())
    task = allowing("{preset: model-api, host: allowed.test}")
    script = """
        url=https://allowed.test/v1/responses
        curl -fsS --json '{}' $url && curl -fsS $url/resp_1 &&
        echo '{"previous_response_id": "resp_1"}' | gzip |
          curl -fsS -H 'Content-Encoding: gzip' --json @- $url && curl -fsS -X DELETE $url/resp_1
    """
    with boxes.new(task, record=tmp_path / "calls.har") as box:
        live = output(box, script)
    with boxes.new(task, replay=tmp_path / "calls.har") as box:
        assert output(box, script) == live
    assert len(events(box, type="http", reason="replay")) == len(network.https.seen) == 4
