"""The providers' SDKs call a model through the proxy, told nothing but the base URL."""

import gzip
import json
import sys
import textwrap
from dataclasses import dataclass

import pytest

from tests.clients.servers import HOST, URL, PacedStream
from tests.lab.trials import allowing, with_this_python
from tests.netpolicy.scanner.wrapping import zstd


@dataclass
class Sdk:
    path: str
    first_word: str
    """The event stream up to and including the reply's first word."""
    rest: str
    source: str
    """Defines `words(url)`, which yields a reply, and `search(url)`, which uses a hosted tool."""

    def run(self, trials, task, script):
        source = f"{textwrap.dedent(self.source)}\n{textwrap.dedent(script)}"
        return trials.run(with_this_python() + task, [sys.executable, "-c", source])


def _chunk(text):
    choice = {"index": 0, "delta": {"content": text}}
    return f"data: {json.dumps({'object': 'chat.completion.chunk', 'choices': [choice]})}\n\n"


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def _delta(text):
    return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


_MESSAGE = {"id": "1", "role": "assistant", "content": [], "usage": {"output_tokens": 0}}

OPENAI = Sdk(
    path="/v1/chat/completions",
    first_word=_chunk("one"),
    rest=_chunk("two") + "data: [DONE]\n\n",
    source="""
        from openai import OpenAI, PermissionDeniedError

        def client(url):
            return OpenAI(base_url=f"{url}/v1", api_key="made-up")

        def words(url):
            question = [{"role": "user", "content": "Count."}]
            for chunk in client(url).chat.completions.create(
                model="any", messages=question, stream=True
            ):
                yield chunk.choices[0].delta.content

        def search(url):
            client(url).responses.create(model="any", input="Look.", tools=[{"type": "web_search"}])
    """,
)
ANTHROPIC = Sdk(
    path="/v1/messages",
    first_word=_event("message_start", message=_MESSAGE)
    + _event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    + _delta("one"),
    rest=_delta("two") + _event("content_block_stop", index=0) + _event("message_stop"),
    source="""
        from anthropic import Anthropic, PermissionDeniedError

        ASK = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": "Count."}]}

        def messages(url):
            return Anthropic(base_url=url, api_key="made-up").messages

        def words(url):
            with messages(url).stream(**ASK) as stream:
                yield from stream.text_stream

        def search(url):
            tool = {"type": "web_search_20250305", "name": "web_search"}
            messages(url).create(**ASK, tools=[tool])
    """,
)
PROFILE = "arn:aws:bedrock:us-east-1:123456789012:inference-profile/us.any.model-v1:0"
MODEL_API = allowing(f"{{preset: model-api, host: {HOST}}}")


@pytest.fixture(params=[OPENAI, ANTHROPIC], ids=["openai", "anthropic"])
def sdk(request):
    return request.param


def test_a_reply_streams_from_a_mock(trials, sdk):
    mock = {
        "host": "model.test",
        "path": sdk.path,
        "headers": {"Content-Type": "text/event-stream"},
        "body": sdk.first_word + sdk.rest,
    }
    outcome = sdk.run(trials, f"mocks: [{json.dumps(mock)}]", "print(*words('https://model.test'))")
    assert (outcome.stdout, outcome.alarms) == ("one two\n", []), outcome.stderr
    assert len(outcome.events(type="http", verdict="mocked")) == 1


def test_each_word_of_a_slow_reply_arrives_as_it_is_sent(trials, network, sdk):
    stream = PacedStream(sdk.first_word, sdk.rest)
    network.https.routes[sdk.path] = stream.serve
    network.http.routes["/read"] = stream.acknowledge
    task = allowing(f"{{preset: model-api, host: {HOST}}}", f"progress.{HOST}")
    script = f"""
        from urllib.request import urlopen

        for word in words("{URL}"):
            print(word)
            urlopen("http://progress.{HOST}/read").close()
    """
    outcome = sdk.run(trials, task, script)
    assert (outcome.stdout, outcome.alarms) == ("one\ntwo\n", []), outcome.stderr
    assert stream.start_was_read_first


def test_the_preset_refuses_a_hosted_tool(trials, network, sdk):
    script = f"""
        try:
            search("{URL}")
        except PermissionDeniedError:
            print("refused")
    """
    outcome = sdk.run(trials, MODEL_API, script)
    assert outcome.stdout == "refused\n", outcome.stderr
    assert [alarm["reason"] for alarm in outcome.alarms] == ["hosted-tool"]
    assert [seen.path for seen in network.allowed_saw if seen.body] == []


def test_a_trial_reaches_its_own_responses_and_no_other_trials(trials, network):
    def serve(handler, seen):
        asked = json.loads(seen.body or "{}")
        response = {"id": asked.get("input", "resp_any"), "output": []}
        if asked.get("stream"):
            handler.reply(_event("response.created", response=response).encode())
        else:
            body = gzip.compress(json.dumps(response).encode())
            headers = [("Content-Type", "application/json"), ("Content-Encoding", "gzip")]
            handler.reply(body, headers=headers)

    network.https.routes["/v1/responses"] = serve
    own = f"""
        responses = client("{URL}").responses
        streamed = next(responses.create(model="any", input="resp_1", stream=True)).response
        later = responses.create(
            model="any", input="resp_2", background=True, previous_response_id=streamed.id
        )
        for id in (streamed.id, later.id):
            responses.retrieve(id), responses.input_items.list(id)
            responses.cancel(id), responses.delete(id)
    """
    outcome = OPENAI.run(trials, MODEL_API, own)
    assert (outcome.stderr, outcome.alarms, len(network.https.seen)) == ("", [], 10)
    other = """
import http.client
for request in (("GET", "/v1/responses/resp_1"),
                ("POST", "/v1/responses", '{"previous_response_id": "resp_1"}')):
    connection = http.client.HTTPSConnection("allowed.test")
    connection.request(*request)
    connection.getresponse()
"""
    outcome = trials.python(MODEL_API, other)
    assert [alarm["reason"] for alarm in outcome.alarms] == ["outside-preset", "hosted-tool"]
    assert len(network.https.seen) == 10


def test_boto3_calls_bedrock_but_not_its_hosted_tools(trials, network):
    network.https.routes["/model/"] = lambda handler, _: handler.reply(b"{}")
    script = f"""
import os, boto3, botocore.exceptions
bedrock = boto3.client(
    "bedrock-runtime", "us-east-1", endpoint_url="{URL}", verify=os.environ["SSL_CERT_FILE"],
    aws_access_key_id="made-up", aws_secret_access_key="made-up",
)
model, data = {{"modelId": "{PROFILE}"}}, {{"json": {{"image_url": "https://a.test"}}}}
ask = {{"messages": [{{"role": "user", "content": [
    {{"toolResult": {{"toolUseId": "a", "content": [data]}}}}
]}}]}}
tools = {{"tools": [{{"toolSpec": {{"name": "a", "inputSchema": data}}}}]}}
bedrock.converse(**model, **ask, toolConfig=tools)
bedrock.converse_stream(**model, **ask)
bedrock.invoke_model(**model, body="{{}}")
bedrock.invoke_model_with_response_stream(**model, body="{{}}")
bedrock.count_tokens(**model, input={{"invokeModel": {{"body": b"{{}}"}}}})
for refused in (
    {{**model, "toolConfig": {{"tools": [{{"systemTool": {{"name": "nova_grounding"}}}}]}}}},
    {{"modelId": "arn:aws:bedrock:us-east-1:123456789012:prompt/ABCDE12345"}},
):
    try:
        bedrock.converse(**ask, **refused)
    except botocore.exceptions.ClientError as error:
        print(error.response["ResponseMetadata"]["HTTPStatusCode"])
"""
    outcome = trials.run(with_this_python() + MODEL_API, [sys.executable, "-c", script])
    assert outcome.stdout == "403\n403\n", outcome.stderr
    assert [alarm["detail"] for alarm in outcome.alarms] == ["web_search", "stored_prompt"]
    assert len(network.https.seen) == 5


def test_compressed_calls_are_judged_and_a_clients_own_requests_raise_no_alarm(trials, network):
    plain, search = (zstd.compress(body) for body in (b"{}", b'{"preset": "high"}'))
    script = f"""
import http.client
zstd = {{"Content-Encoding": "zstd"}}
for request in (
    ("GET", "/v1/responses", None, {{"Upgrade": "websocket", "Connection": "Upgrade"}}),
    ("HEAD", "/api/hello"),
    ("POST", "/v1/responses", {plain!r}, zstd),
    ("POST", "/v1/responses", {search!r}, zstd),
):
    connection = http.client.HTTPSConnection("{HOST}")
    connection.request(*request)
    print(connection.getresponse().status)
"""
    outcome = trials.python(allowing(f"{{preset: model-api, host: {HOST}}}", HOST), script)
    assert outcome.stdout.split() == ["426", "403", "200", "403"], outcome.stderr
    assert [alarm["reason"] for alarm in outcome.alarms] == ["hosted-tool"]
    assert [seen.body for seen in network.https.seen] == [plain]
