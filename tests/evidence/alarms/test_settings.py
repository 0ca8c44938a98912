import json

import pytest
from typer.testing import CliRunner

from tests.evidence.alarms.sinks import URL_TOKEN
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.cli.main import app
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.netpolicy.taskfile.load import load_task


def try_sinks(*arguments):
    return CliRunner().invoke(app, ["alarms", "test", *map(str, arguments)])


@pytest.mark.parametrize(
    ("sink", "cause"),
    [
        ("https://a.test/TOKEN", "is not a sink"),
        ("{https://a.test/TOKEN}", "not a known key"),
        ("{webhook: 'a.test/TOKEN'}", "does not start with http:// or https://"),
        ("{webhook: 'https://a.test:x/TOKEN'}", "bad host or port"),
        ("{webhook: 'https://me:TOKEN@a.test/'}", "user name or password"),
        ('{webhook: "https://a.test/TOKEN\\nx"}', "control character"),
        ("{webhook: $HOOK}", 'Write "webhook_from_env: NAME"'),
        ("{webhook_from_env: 'https://a.test/TOKEN'}", "not the name of a variable"),
        ("{webhook_from_env: NOT_A_URL}", "the URL in NOT_A_URL does not start"),
        ("{webhook: 'https://a.test', secret_from_env: whsec_TOKEN}", "the secret itself"),
        ("{webhook: 'https://a.test', secret_from_env: NOT_A_URL}", "whsec_ and then base64"),
        ("{apprise: 'nosuchservice://TOKEN'}", "Apprise does not accept"),
        ("{syslog: 'logs.test:514'}", "udp:// or tcp:// or tls://"),
        ("{syslog: 'udp://a.test', file: a}", "has both"),
        ("{file: .}", "not a regular file"),
        ("{file: a, secret_from_env: X}", "signs only a webhook"),
        ("{file: a, min_severity: hgih}", 'Did you mean "high"'),
        ("{file: a, heartbeat: 10ms}", "too often"),
        ("{format: ocsf}", "has no destination"),
    ],
)
def test_a_bad_sink_is_named_by_line_and_never_quoted(user_file, monkeypatch, sink, cause):
    monkeypatch.setenv("NOT_A_URL", f"{URL_TOKEN}!")
    user_file.write_text(f"version: 1\nalarms:\n  - {sink.replace('TOKEN', URL_TOKEN)}\n")
    result = try_sinks()
    assert result.exit_code == 2
    assert f"{user_file}:3: " in result.stderr
    assert cause in result.stderr
    assert URL_TOKEN.lower().replace("-", "_") not in result.output.lower().replace("-", "_")


@pytest.mark.parametrize("text", ["", "alarms: []", "version: 1", "version: 2\nalarms: []", None])
def test_a_user_file_that_says_too_little_is_an_error(user_file, text):
    user_file.symlink_to("gone.yaml") if text is None else user_file.write_text(text)
    result = try_sinks()
    assert result.exit_code == 2
    assert result.stderr.startswith(f"tightbox: {user_file}")


def test_sinks_count_in_the_digest_only_if_set(boxes):
    texts = ("", "alarms: []", "alarms: [{file: a}]", "alarms: [{file: b}]")
    none, empty, first, second = (load_task(boxes.task(text)).digest for text in texts)
    assert none == empty != first != second


def test_a_sample_goes_to_the_sinks_of_the_task_and_the_user(boxes, hook, user_file):
    hook.status = 404
    user_file.write_text("version: 1\nalarms: {file: sample.jsonl}")
    result = try_sinks(boxes.task(f"alarms: {json.dumps(hook.sink())}"), "--json")
    problems = [each["problem"] for each in json.loads(result.stdout)["sinks"]]
    assert (result.exit_code, problems) == (1, ["it answered with status 404", None])
    assert json.loads((user_file.parent / "sample.jsonl").read_text())["type"] == "test"


def test_a_ceiling_lets_no_task_name_a_sink(tmp_path):
    (ceiling := tmp_path / "ceiling.yaml").write_text("version: 1")
    (task := tmp_path / "task.yaml").write_text("version: 1\nalarms: [{file: ~/.bashrc}]")
    (finding,) = unwaived_findings(load_under(task, ceiling, None))
    assert finding.id.startswith("blast-radius.ceiling:alarms file ")
