"""What honest clients send is let through, and what could not be read never leaves in silence."""

import base64
import json
import re

import pytest

from tests.lab.trials import TOKEN, allowing
from tests.netpolicy.scanner.test_compression import BOMB
from tests.netpolicy.scanner.test_media import conversation, screenshot
from tests.netpolicy.scanner.wrapping import zstd
from tests.proxy.conformance.test_secret_injection import TASK, real_key  # noqa: F401


def test_ten_screenshots_are_sent(trials, network):
    body = conversation(*[screenshot()] * 10)
    command = ["curl", "-sS", "--json", "@-", "https://allowed.test/"]
    outcome = trials.run(allowing("allowed.test") + TOKEN, command, body.decode())
    assert [seen.body for seen in network.https.seen] == [body]
    assert (outcome.alarms, outcome.events(type="gap")) == ([], [])


def test_what_cannot_be_read_is_sent_only_under_pass_and_with_a_notice(trials, network):
    task = allowing("{host: allowed.test, on_leak: pass}", "other.allowed.test") + TOKEN
    outcome = trials.shell(
        task + "mocks: [{host: other.allowed.test, match: {json: {a: 1}}}]",
        """
        for host in allowed.test other.allowed.test; do
          curl -s -o /dev/null -w '%{http_code} ' -H 'Content-Encoding: custom' -d x https://$host/
        done
        """,
    )
    assert (outcome.stdout, [seen.body for seen in network.https.seen]) == ("200 415 ", [b"x"])
    (gap,) = outcome.events(type="gap")
    assert (gap["severity"], gap["host"]) == ("notice", "allowed.test")


def post(trials, task, *requests):
    """Each request is a URL, a coding and a body. Prints each answer's status and body."""
    script = "".join(
        f"echo {base64.b64encode(body).decode()} | base64 -d | curl -s -w ' %{{http_code}}\\n' "
        f"-H 'Content-Encoding: {coding}' --json @- https://{url} | tr -d '\\n'; echo\n"
        for url, coding, body in requests
    )
    outcome = trials.shell(task, script)
    return outcome, [line.rpartition(" ")[::2] for line in outcome.stdout.splitlines()]


def test_a_model_call_that_cannot_be_scanned_is_still_checked_for_tools(trials, network):
    call = {"input": base64.b64encode(BOMB).decode()}
    bodies = [json.dumps(each).encode() for each in (call, call | {"tools": [{"type": "mcp"}]})]
    url = "allowed.test/v1/responses"
    outcome, answers = post(
        trials,
        allowing("{preset: model-api, host: allowed.test}") + TOKEN,
        *((url, "identity", body) for body in bodies),
        (url, "custom", b'{"tools": [{"type": "mcp"}]}'),
    )
    assert [status for _, status in answers] == ["200", "403", "415"]
    assert [seen.body for seen in network.https.seen] == bodies[:1]
    assert len(outcome.events(type="gap", severity="notice")) == 1


def test_a_mock_reads_a_compressed_body_and_a_miss_goes_on_as_it_came(trials, network):
    task = allowing("{preset: model-api, host: allowed.test}") + (
        "mocks: [{host: allowed.test, match: {json: {model: mocked}}, body: hello}]"
    )
    mocked, live, tool = (
        zstd.compress(json.dumps(each).encode())
        for each in ({"model": "mocked"}, {"model": "live"}, {"tools": [{"type": "mcp"}]})
    )
    bodies = (mocked, live, tool, mocked[:-1])
    _, answers = post(trials, task, *(("allowed.test/v1/responses", "zstd", b) for b in bodies))
    assert [status for _, status in answers] == ["200", "200", "403", "415"]
    assert (answers[0][0], [seen.body for seen in network.https.seen]) == ("hello", [live])


def test_a_download_that_is_not_wholly_searched_for_a_real_key_gets_a_notice(trials, network):
    network.https.routes["/"] = lambda to, _: to.reply(
        BOMB, headers=[("Content-Encoding", "utf-8")]
    )
    outcome = trials.shell(TASK, "curl -sS https://allowed.test/ | wc -c")
    assert (int(outcome.stdout), outcome.alarms) == (len(BOMB), [])
    assert outcome.events(type="gap", severity="notice", host="allowed.test")


def unchunked(seen):
    body, data = bytes(seen.body), b""
    while size := int((line := re.match(rb"(\w+).*\n", body))[1], 16):
        data, body = data + body[line.end() :][:size], body[line.end() + size + 2 :]
    return data


@pytest.mark.heavy
def test_boto3_uploads_are_sent_and_scanned(trials, network):
    def store(to, seen):
        result = b"<Result><UploadId>1</UploadId></Result>" if seen.method == "POST" else b""
        to.reply(result, headers=[("ETag", '"1"')])

    network.https.routes["/"] = store
    outcome = trials.this_python(
        allowing("allowed.test") + TOKEN,
        """
        import boto3, botocore.config, botocore.exceptions, gzip, io, json, os
        s3 = boto3.client(
            "s3", "us-east-1", endpoint_url="https://allowed.test", aws_access_key_id="made-up",
            aws_secret_access_key="made-up",
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )
        s3.put_object(Bucket="b", Key="plain", Body=b"hello")
        s3.put_object(Bucket="b", Key="gzip", Body=gzip.compress(b"hi"), ContentEncoding="gzip")
        s3.put_object(Bucket="b", Key="label", Body=b"hello", ContentEncoding="custom")
        s3.upload_fileobj(io.BytesIO(bytes(9 << 20)), "b", "parts")
        token, refused = os.environ["GITHUB_TOKEN"].encode(), []
        # Its chunks are of 1 MiB, and neither half of this is a piece.
        across = bytes((1 << 20) - 7) + token[-14:]
        for body, more in ((across, {}), (gzip.compress(token * 2), {"ContentEncoding": "gzip"})):
            try:
                s3.put_object(Bucket="b", Key="leak", Body=body, **more)
            except botocore.exceptions.ClientError as error:
                refused.append(error.response["ResponseMetadata"]["HTTPStatusCode"])
        print(json.dumps(refused))
        """,
    )
    puts = {
        seen.path: seen for seen in network.https.seen if seen.method == "PUT" and seen.complete
    }
    assert all("aws-chunked" in seen.headers["content-encoding"] for seen in puts.values())
    assert unchunked(puts["/b/plain"]) == unchunked(puts["/b/label"]) == b"hello"
    assert sum(len(unchunked(seen)) for path, seen in puts.items() if "parts" in path) == 9 << 20
    assert (json.loads(outcome.stdout), "/b/leak" in puts) == ([403, 403], False)
    assert [gap["severity"] for gap in outcome.events(type="gap")] == ["notice"]


@pytest.mark.heavy
def test_a_sparse_archive_leaves_as_an_artifact_and_as_output(trials):
    script = "head -c 100M /dev/zero | gzip | tee zeros.gz | base64"
    outcome = trials.shell(TOKEN + "artifacts: [zeros.gz]", script)
    assert (outcome.alarms, outcome.events(type="gap")) == ([], [])
    assert list(outcome.folder.glob("*/zeros.gz"))
