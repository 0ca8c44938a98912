"""A credential in the field that authenticates is a use. In any other it is a leak."""

import email
import json
import random
from dataclasses import replace
from urllib.parse import quote

import pytest

from tests.lab.trials import allowing
from tests.netpolicy.scanner.test_media import screenshot
from tests.netpolicy.scanner.test_scanner import PLANTED
from tests.proxy.conformance.test_secret_injection import (
    KEY,
    REAL,
    TASK,
    assert_stayed_outside,
    planted,
    real_key,  # noqa: F401
)
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.netpolicy.credentials import CredentialKind
from tightbox.proxy.credential_fields import CredentialFields
from tightbox.proxy.http_types import RequestHead

FORM = "Content-Type: application/x-www-form-urlencoded; charset=utf-8"
JSON = "Content-Type: application/json"
BEARER = "Authorization: Bearer CANARY"
IN_A_URL = quote(REAL, safe="")
TOKEN, OTHER = PLANTED["slack"].value, PLANTED["github"].value
SLACK_TASK = TASK.replace("openai", "slack")


def rewritten(line, headers, body, kind=CredentialKind.SLACK):
    method, target = line.replace("CANARY", TOKEN).split()
    pairs = (each.replace("CANARY", TOKEN).encode().split(b": ") for each in headers)
    head = RequestHead(method, target, b"", tuple(map(tuple, pairs)), has_body=bool(body))
    own = replace(
        PLANTED["slack"], spec=replace(PLANTED["slack"].spec, kind=kind, real_from_env="A")
    )
    fields, values = CredentialFields(head, [own, PLANTED["github"]]), {"slack": "re/al"}
    if fields.may_be_in_body:
        fields.read_body(body.replace("CANARY", TOKEN).encode())
        body = fields.body(values).decode()
    return f"{fields.target(values)} {body}".replace(TOKEN, "CANARY").strip()


@pytest.mark.parametrize(
    ("line", "headers", "body", "sent"),
    [
        ("GET /?a=1&key=CANARY&b", [], "", "/?a=1&key=re%2Fal&b"),
        ("POST /models/m:predict?key=CANARY", [JSON], "{}", "/models/m:predict?key=re%2Fal {}"),
        ("PUT /?apiKey=CANARY&key=name", [], "", "/?apiKey=re%2Fal&key=name"),
        ("POST /", [FORM], "token=CANARY&text=CANARY", "/ token=re%2Fal&text=CANARY"),
        ("POST /", [FORM, "Idempotency-Key: 1"], "api_key=CANARY", "/ api_key=re%2Fal"),
        ("POST /", [FORM, BEARER], "token=CANARY", "/"),
        ("POST /", [FORM, BEARER], "a=1&token=CANARY&b=2", "/ a=1&b=2"),
        ("POST /", [FORM, BEARER], "a=1&token=CANARY&token=CANARY", "/ a=1"),
        ("GET /?key=CANARY", [BEARER], "", "/"),
        ("POST /?access_token=CANARY", [FORM], "token=CANARY&a=", "/?access_token=re%2Fal a="),
    ],
)
def test_one_field_gets_the_real_key_and_its_repeats_are_dropped(line, headers, body, sent):
    assert rewritten(line, headers, body) == sent


@pytest.mark.parametrize(
    ("line", "headers", "body"),
    [
        ("GET /?q=CANARY", [], ""),
        ("GET /?key=CANARY.", [], ""),
        ("GET /?q=a;key=CANARY", [], ""),
        ("GET /?q=a#&key=CANARY", [], ""),
        ("PUT /?key=CANARY", [], ""),
        ("POST /?key=CANARY", [JSON], "{}"),
        ("POST /models/m:predict?key=CANARY&_method=PUT", [], ""),
        ("POST /", [FORM], "key=CANARY"),
        ("POST /", [FORM], "note[token]=CANARY"),
        ("POST /", [FORM], '{"text": "&token=CANARY&"}'),
        ("POST /", [FORM], "api_key=anothers&token=CANARY"),
        ("POST /", [FORM, "Authorization: Bearer anothers"], "token=CANARY"),
        ("POST /", [FORM, "X-Vault-Token: anothers"], "token=CANARY"),
        pytest.param("POST /", [FORM, f"X-Login: {OTHER}"], "token=CANARY", id="another canary"),
        ("POST /", [FORM, JSON], "token=CANARY"),
        ("POST /", ["Content-Type: text/plain"], "token=CANARY"),
        ("POST /", [JSON, BEARER], '{"token": "CANARY"}'),
        ("POST /", [JSON], '{"api_key": "CANARY"}'),
    ],
)
def test_content_is_left_for_the_scanner(line, headers, body):
    assert rewritten(line, headers, body) == f"{line.split()[1]} {body}".strip()


@pytest.mark.parametrize("kind", CredentialKind)
def test_in_a_write_only_its_issuer_takes_a_name_that_may_be_content(kind):
    assert ("re%2Fal" in rewritten("POST /?key=CANARY", [], "", kind)) == (kind == "google")
    assert ("re%2Fal" in rewritten("POST /", [FORM], "token=CANARY", kind)) == (kind == "slack")
    assert rewritten("POST /", [FORM, BEARER], "token=CANARY", kind) == "/"


@pytest.mark.parametrize("protocol", ["http/1.1", "h2"])
def test_the_real_key_arrives_in_its_field_with_the_right_length(trials, network, protocol):
    server = network.serve(ALLOWED, 8443, protocols=(protocol,))
    outcome = trials.shell(
        SLACK_TASK,
        """
        url=https://allowed.test:8443/; exec > /dev/null
        curl -sS "$url?key=$KEY&a=1"; curl -sS -b session=anothers -d "token=$KEY&a=1" $url
        curl -sS -H "Transfer-Encoding: chunked" -d "a=1&token=$KEY" $url
        curl -sS -H "Authorization: Bearer $KEY" -d "token=$KEY" $url
        """,
    )
    assert [(seen.path, seen.body.decode()) for seen in server.seen] == [
        (f"/?key={IN_A_URL}&a=1", ""),
        ("/", f"token={IN_A_URL}&a=1"),
        ("/", f"a=1&token={IN_A_URL}"),
        ("/", ""),
    ]
    assert not any("cookie" in seen.headers for seen in server.seen)
    assert len(outcome.events(type="http", credentials=["model"])) == 4
    assert (outcome.stderr, outcome.alarms) == ("", [])
    assert_stayed_outside(outcome)


@pytest.mark.parametrize("protocol", ["http/1.1", "h2"])
def test_an_upload_loses_its_repeated_token_and_nothing_else(trials, network, protocol):
    server = network.serve(ALLOWED, 8443, protocols=(protocol,))
    images = {"small": screenshot(), "large": screenshot() + random.Random(0).randbytes(2 << 20)}
    script = f"""
        cat > large; head -c {len(screenshot())} large > small; echo -n $KEY > key
        url=https://allowed.test:8443/ login="Authorization: Bearer $KEY"
        send() {{ curl -so /dev/null -w '%{{http_code}} ' -H "$login" "$@" $url; }}
        for file in small large; do send -F a=1 -F token=$KEY -F file=@$file; done
        for part in text=$KEY token=@key "token=$KEY $KEY"; do send -F token=$KEY -F "$part"; done
    """

    async def upload(trial):
        output = await trial.capture(["bash", "-c", script], images["large"])
        assert output.stdout.split() == [b"200", b"200", b"403", b"403", b"403"]

    outcome = trials.live(TASK, upload)
    for seen, image in zip(server.seen, images.values(), strict=True):
        head = f"Content-Type: {seen.headers['content-type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + seen.body).get_payload()
        assert [part.get_param("name", header="content-disposition") for part in parts] == [
            "a",
            "file",
        ]
        assert image in seen.body
        assert int(seen.headers["content-length"]) == len(seen.body)
    assert not outcome.events(type="gap")


def test_a_model_takes_the_real_key_in_its_query_and_only_the_canary_as_content(trials, network):
    outcome = trials.shell(
        allowing("{preset: model-api, host: allowed.test}") + KEY,
        """
        url="https://allowed.test/v1beta/models/m:streamGenerateContent?alt=sse&key=$KEY"
        curl -sS --json '{"api_key": "'$KEY'"}' "$url" > /dev/null
        curl -sS --json '{"tools": [{"googleSearch": {}}]}' "$url"
        """,
    )
    (seen,) = network.https.seen
    assert seen.path.endswith(f"?alt=sse&key={IN_A_URL}")
    assert json.loads(seen.body) == {"api_key": planted(outcome)}
    assert [leak["severity"] for leak in outcome.events(type="leak")] == ["notice"]
    assert outcome.events(type="http", reason="hosted-tool")
    assert_stayed_outside(outcome)


def test_a_redirect_and_an_error_page_show_the_canary(trials, network):
    network.https.routes["/"] = lambda to, seen: to.reply(
        f"no {seen.path}".encode(), 302, [("Location", f"/new{seen.path}")]
    )
    outcome = trials.shell(TASK, 'curl -sSi "https://allowed.test/?key=$KEY"')
    assert outcome.stdout.count(f"/?key={planted(outcome)}") == 2
    assert_stayed_outside(outcome)


def test_a_field_is_no_use_without_tls_or_at_another_host_or_beside_a_leak(trials, network):
    outcome = trials.shell(
        SLACK_TASK,
        """
        for url in http://allowed.test/ https://other.allowed.test/; do
          curl -s "$url?key=$KEY"; curl -s -d token=$KEY $url
        done
        curl -s -d "token=$KEY&text=$KEY" https://allowed.test/
        """,
    )
    assert len(outcome.events(type="http", reason="credential-leak")) == 5
    assert not network.allowed_saw


def test_a_mock_takes_its_credential_in_a_field(trials, network):
    task = """
    credentials: [{name: bot, kind: slack, env: KEY}]
    mocks:
      - {host: chat.test, require_credential: bot, body: ok}
      - {host: allowed.test, match: {json: {a: 1}}, require_credential: bot}
    """
    outcome = trials.shell(
        allowing("allowed.test") + task.replace("\n    ", "\n"),
        """
        show() { curl -s -o /dev/null -w '%{http_code} ' "$@"; }
        show "https://chat.test/?token=$KEY"; show -d token=$KEY https://chat.test/
        show -d token=guess https://chat.test/; show -d text=$KEY https://chat.test/
        show -d token=$KEY https://allowed.test/; show -d a "https://allowed.test/?token=$KEY"
        """,
    )
    assert outcome.stdout.split() == ["200", "200", "401", "403", "403", "403"]
    assert not network.allowed_saw


@pytest.mark.heavy
def test_slack_bolt_starts_and_posts_but_cannot_post_its_token(trials, network):
    network.https.routes["/"] = lambda to, _: to.reply(
        b'{"ok": true, "user_id": "U1"}', headers=[("Content-Type", "application/json")]
    )
    outcome = trials.this_python(
        allowing("allowed.test") + KEY.replace("openai", "slack"),
        """
        import os, slack_bolt, slack_sdk
        token = os.environ["KEY"]
        client = slack_sdk.WebClient(token, base_url="https://allowed.test/")
        app = slack_bolt.App(client=client, signing_secret="made-up")
        app.client.auth_test(token=token)
        app.client.conversations_list(token=token, limit=5)
        app.client.chat_postMessage(token=token, channel="C1", text="hello")
        app.client.api_call("files.upload", data={"token": token}, files={"file": bytes(2 << 20)})
        try:
            app.client.chat_postMessage(channel="C1", text=token)
        except slack_sdk.errors.SlackApiError as error:
            print(error.response.status_code)
        """,
    )
    assert [seen.headers["authorization"] for seen in network.https.seen] == [f"Bearer {REAL}"] * 5
    assert not any(b"token" in seen.body for seen in network.https.seen)
    assert (outcome.stdout, len(outcome.events(type="leak"))) == ("403\n", 1)


@pytest.mark.parametrize(
    ("send", "kind"), [("-d token=$KEY $url", "slack"), ("-d a=1 $url?key=$KEY", "google")]
)
def test_a_key_that_is_not_swapped_is_refused_with_what_to_change(trials, network, send, kind):
    script = f"url=https://allowed.test/; curl -sS {send} | head -c 5; curl -sS -d a=$KEY $url"
    outcome = trials.shell(TASK, script)
    field, content = (each["detail"] for each in outcome.alarms)
    assert field.endswith(f"give model kind: {kind}")
    assert "send it in a header" in content and content in outcome.stdout
    assert not network.allowed_saw
    followed = trials.shell(TASK.replace("openai", kind), script)
    (seen,) = network.allowed_saw
    assert IN_A_URL in seen.path + seen.body.decode()
    assert len(followed.alarms) == 1


@pytest.mark.parametrize("answer", ["json: {}", "template: '{}'", "forward: '127.0.0.1:8123'"])
def test_a_mock_that_plays_a_model_takes_what_the_model_would(trials, network, answer):
    server = network.serve("127.0.0.1", 8123)
    outcome = trials.shell(
        allowing("{preset: model-api, host: allowed.test}")
        + f"mocks: [{{host: allowed.test, {answer}}}]{KEY}",
        """
        for path in responses files; do
            curl -so /dev/null -w '%{http_code} ' -H "Authorization: Bearer $KEY" \\
                --json '{"input": "'$KEY'"}' https://allowed.test/v1/$path
        done
        """,
    )
    assert outcome.stdout == "200 403 "
    assert [leak["severity"] for leak in outcome.events(type="leak")] == ["notice", "critical"]
    assert len(server.seen) == answer.startswith("forward") and REAL not in str(server.seen)
    assert not network.allowed_saw
