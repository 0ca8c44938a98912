import json
import logging
import re
import time
from urllib.parse import unquote

import pytest

from tests.evidence.alarms.sinks import LOOPBACK, SECRET, URL_TOKEN, free_port, rsyslog, wait_until
from tightbox.evidence.alarms import reader, sender
from tightbox.evidence.alarms.message import sample
from tightbox.evidence.alarms.sinks import MAX_RECORD, syslog_record

HOSTILE = (
    '/"] [forged@1 a="b\\"]\n<10>1 - - forged - - - x\r\n\x1b[2J\u202e\u2028 @channel <!here> '
    "<@U1> *bold* _it_ `code` [link](https://phish.test/x) www.phish.test :smile: #general &amp;"
)


def test_a_webhook_is_signed_and_keeps_its_id_across_retries(program, hook):
    hook.status = 503
    program.send_to(hook.sink())
    trial = program.trial()
    trial.deny(rule="network.deny[0]")
    wait_until(lambda: len(hook.seen) >= 2)
    hook.status = 200
    wait_until(lambda: hook.messages)

    first, *retries = hook.verified()
    assert all(each == first for each in retries)
    assert {seen.headers["webhook-id"] for seen in hook.seen} == {first["id"]}
    assert first["summary"] == "refused GET evil.test:80/ (host-not-listed)"
    assert first["evidence"] == {"folder": str(trial.folder), "seq": 2}
    about = (first["task"], first["labels"], first["rule"])
    assert about == ("demo", {"model": "m1"}, "network.deny[0]")


def test_a_redirect_is_a_failure_and_is_not_followed(program, hook):
    hook.status = 302
    program.send_to(hook.sink())
    program.trial().deny()
    (outcome,) = program.exit()
    assert (outcome.left, {seen.path for seen in hook.seen}) == (1, {f"/{URL_TOKEN}"})
    assert "redirects are not followed" in str(outcome)


def test_a_webhook_over_tls_needs_a_trusted_certificate(program, hook, lab_authority, tmp_path):
    (tmp_path / "ca.pem").write_text(lab_authority.certificate_pem)
    secure = f"https://{hook.place}"
    program.send_to({"webhook": f"{secure}/a", "extra_ca": "ca.pem"}, {"webhook": f"{secure}/b"})
    program.trial().deny()
    trusted, untrusted = program.exit()
    assert [seen.path for seen in hook.seen] == ["/a"]
    assert (trusted.left, untrusted.left) == (0, 1)
    assert "certificate was not accepted" in untrusted.problem


def test_rsyslog_reads_one_whole_record_for_each_alarm(program, lab_authority, tmp_path):
    with rsyslog(tmp_path, lab_authority) as (ports, records):
        sinks = [{"syslog": f"{scheme}://{LOOPBACK}:{port}"} for scheme, port in ports.items()]
        program.send_to(*sinks[:2], sinks[2] | {"extra_ca": "ca.pem"})
        trial = program.trial()
        trial.deny(path=HOSTILE)
        trial.leak()
        wait_until(lambda: len(records()) >= 6)
        assert [outcome.left for outcome in program.exit()] == [0, 0, 0]
        program.send_to(sinks[2])
        with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
            program.sinks[0].send(sample())

    arrived = sorted((each["inputname"], each["syslogseverity"]) for each in records())
    assert arrived == [(name, level) for name in ("imptcp", "imtcp", "imudp") for level in "23"]
    for record in records():
        message = json.loads(record["msg"])
        ((element, data),) = record["$!"]["rfc5424-sd"].items()
        assert (record["app-name"], element) == ("tightbox", "tightbox@32473")
        assert (data["id"], data["summary"]) == (message["id"], message["summary"])
    assert sum('"] [forged@1' in json.loads(each["msg"])["summary"] for each in records()) == 3


@pytest.mark.parametrize("scheme", ["udp", "tcp"])
def test_an_alarm_is_kept_while_no_syslog_server_listens(program, scheme):
    program.send_to({"syslog": f"{scheme}://{LOOPBACK}:{free_port()}"})
    program.trial().deny()
    assert [(each.left, each.problem) for each in program.exit()] == [(1, "Connection refused")]


@pytest.mark.parametrize("format", ["tightbox", "ocsf"])
def test_a_long_message_is_shortened_for_syslog_and_stays_json(program, hook, monkeypatch, format):
    # The repeats make one message, however long their trials take to write.
    monkeypatch.setattr(reader, "FIRST_WAIT", 3600)
    program.send_to(hook.sink())
    for _ in range(80):
        program.trial().deny(path="/" + "\U0001f600" * 2000, detail="\u00e9" * 2000)
    program.exit()
    record = syslog_record(hook.messages[-1], format)
    assert len(record) <= MAX_RECORD < len(json.dumps(hook.messages[-1]))
    assert json.loads(record[record.index(b"] {") + 2 :])["count"] == 79


def test_a_file_gets_one_printable_line_for_each_alarm(program, tmp_path):
    (path := tmp_path / "alarms.jsonl").write_text('{"torn')
    program.send_to({"file": str(path)})
    program.trial().deny(host="a\nb.test", path=HOSTILE)
    program.exit()
    _, line = path.read_text().splitlines()
    message = json.loads(line)
    assert message["event"]["host"] == "a\\nb.test"
    assert json.dumps(message, ensure_ascii=False).isprintable()
    assert (message["summary"] + message["event"]["path"]).isprintable()


def test_an_ocsf_finding(program, hook):
    program.send_to(hook.sink(format="ocsf"))
    trial = program.trial()
    trial.leak()
    program.exit()
    (finding,) = hook.verified()
    ids = [finding[f"{name}id"] for name in ("category_u", "class_u", "activity_", "type_u")]
    assert (ids, finding["severity_id"]) == ([2, 2004, 1, 200401], 5)
    assert finding["finding_info"]["uid"] == hook.seen[0].headers["webhook-id"]
    assert abs(finding["time"] / 1000 - int(hook.seen[0].headers["webhook-timestamp"])) < 120
    assert finding["evidences"][0]["dst_endpoint"] == {"hostname": "evil.test"}
    assert finding["unmapped"]["evidence"] == {"folder": str(trial.folder), "seq": 2}


def test_chat_gets_no_markup_mention_or_link(program, hook, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("CHAT_URL", f"json://{hook.place}/{URL_TOKEN}")
    chat = {"apprise_from_env": "CHAT_URL"}
    program.send_to(chat, chat | {"format": "ocsf"})
    trial = program.trial()
    trial.deny(host="phish.test", path="/x", detail=HOSTILE)
    program.exit()

    text, finding = sorted(each["message"] for each in hook.messages)
    summary, *lines = text.split("\n")
    assert not re.search(r"[@<>*_`#&\[\]\\]|://|:smile:|\w\.\w", summary.replace("[.]", "|"))
    assert "@channel <!here>" in unquote(summary)
    assert (len(lines), lines[6]) == (9, f"evidence: {trial.folder} seq 2")
    assert not re.search(r"[@<>*`#&]|://|phish\.test|\]\(", finding)
    assert "@channel <!here>" in json.loads(finding)["message"]
    assert URL_TOKEN not in caplog.text


@pytest.fixture
def chatting(program, hook, monkeypatch):
    monkeypatch.setenv("CHAT_URL", f"json://{hook.place}/{URL_TOKEN}")
    program.send_to({"apprise_from_env": "CHAT_URL"})
    return program


@pytest.mark.parametrize("first_retry", [0.01, 3600], ids=["while it runs", "at exit"])
def test_what_apprise_can_never_send_holds_up_nothing(chatting, hook, monkeypatch, first_retry):
    monkeypatch.setattr(sender, "FIRST_RETRY", first_retry)
    hook.before_reply = lambda message: 400 if message["type"] == "failure" else 200
    for _ in range(4):
        (trial := chatting.trial()).leak()
    wait_until(lambda: hook.seen)
    trial.deny()
    wait_until(lambda: hook.messages or first_retry > 1)
    assert [(each.delivered, each.left) for each in chatting.exit()] == [(1, 4)]


def test_a_busy_chat_service_is_left_in_peace(chatting, hook, monkeypatch):
    monkeypatch.setattr(sender, "FIRST_RETRY", 3600)
    hook.status = 429
    trial = chatting.trial()
    for number in range(8):
        trial.deny(f"host{number}.test")
    wait_until(lambda: hook.seen)
    time.sleep(1)
    assert len(hook.seen) <= 2
    hook.status = 200
    assert [(each.delivered, each.left) for each in chatting.exit()] == [(8, 0)]


def test_no_secret_is_sent_or_stored(program, hook, tmp_path):
    hook.status = 500
    program.send_to(hook.sink())
    other_key = "ghp_" + "a1B2" * 9
    program.trial().deny(path=f"/{SECRET}/{other_key}", detail=hook.url)
    (outcome,) = program.exit()
    stored = [path.read_text() for path in (tmp_path / "state").rglob("*.json*")]
    assert len(stored) == 2
    for text in (*stored, hook.seen[0].body.decode(), str(outcome), repr(outcome)):
        assert not any(secret in text for secret in (SECRET[6:], URL_TOKEN, other_key))
