import gzip
import json

import pytest
import typer
from typer.testing import CliRunner

from tightbox.cli.explain import explain

TASK = """\
version: 1
network:
  allow: [docs.test]
mocks: [{host: fake.test}]
"""


@pytest.fixture
def run(tmp_path):
    app = typer.Typer()
    app.command()(explain)

    def invoke(*arguments, task=TASK, input=None):
        (tmp_path / "task.yaml").write_text(task)
        return CliRunner().invoke(app, [str(tmp_path / "task.yaml"), *arguments], input=input)

    return invoke


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("https://docs.test/a", 0, "GET docs.test/a is allowed by network.allow[0] (line 3)."),
        ("DOCS.test.", 0, "allowed (allow-rule)"),
        ("http://fake.test", 0, "mocked (mock)"),
        ("https://docs.test@other.test/", 1, "add {host: other.test} to network.allow"),
        ("ftp://docs.test/", 2, "Only HTTP"),
        ("https://docs.test:http/", 2, "port"),
        ("https://", 2, "it is empty"),
    ],
)
def test_the_status_and_words_follow_the_decision(run, url, status, words):
    result = run("get", url)
    assert result.exit_code == status
    assert words in (result.stderr if status == 2 else result.stdout)


def test_json_is_one_document(run):
    report = json.loads(run("GET", "https://docs.test/a?token=secret", "--json").stdout)
    assert (report["verdict"], report["rule"], report["line"]) == ("allowed", "network.allow[0]", 3)
    assert "secret" not in str(report)


def test_a_bad_task_is_bad_input(run):
    result = run("GET", "docs.test", "--json", task="version: 1\nnetwrk: {}")
    assert result.exit_code == 2
    assert "task.yaml:2: netwrk is not a known key" in json.loads(result.stdout)["error"]


def test_what_the_user_typed_stays_text(run):
    assert "/[red]%1B[2J" in run("GET", "https://docs.test/[red]\x1b[2J").stdout


@pytest.mark.parametrize(
    ("question", "status", "words"),
    [
        ("tcp db.test:5432", 0, "Nothing sent on it is inspected."),
        ("GET http://db.test:5432/", 0, "Nothing sent on it is inspected."),
        ("TCP db.test:22", 1, "add {host: db.test, ports: [22], protocol: tcp}"),
        ("TCP model.test:443", 1, "denied (not-http)"),
        ("TCP db.test", 2, "needs a port"),
        ("POST model.test/v1/messages", 0, "check for hosted tools"),
        ("GET wss://docs.test/feed", 1, "needs both GET and POST). To allow it"),
    ],
)
def test_connections_websockets_and_bodies(run, question, status, words):
    task = """
        version: 1
        network:
          allow:
            - {host: db.test:5432, protocol: tcp}
            - {host: model.test, preset: model-api}
            - {host: docs.test, methods: GET}
    """
    result = run(*question.split(), task=task)
    assert result.exit_code == status
    assert words in result.output


MODEL_TASK = "version: 1\nnetwork: {allow: [{preset: model-api, host: m.test}]}"
CALL = ("POST", "m.test/v1/responses")
SEARCH = '{"tools": [{"type": "web_search"}]}'


def test_a_body_gets_the_proxys_check_as_text_or_from_a_file(run, tmp_path):
    (tmp_path / "a.json").write_text(SEARCH)
    (tmp_path / "a.gz").write_bytes(gzip.compress(SEARCH.encode()))
    compressed = (str(tmp_path / "a.gz"), "-H", "Content-Encoding: gzip")
    for body in ((SEARCH,), (str(tmp_path / "a.json"),), (f"@{tmp_path}/a.json",), compressed):
        result = run(*CALL, "--body", *body, task=MODEL_TASK)
        assert result.exit_code == 1
        assert "add [web_search] to tools in network.allow[0]" in result.stdout
    report = json.loads(run(*CALL, "--json", "--body", "{}", task=MODEL_TASK).stdout)
    assert (report["verdict"], report["needs_body"]) == ("allowed", False)


def test_a_body_comes_from_standard_input(run):
    assert "(hosted-tool)" in run(*CALL, "--body", "-", task=MODEL_TASK, input=SEARCH).stdout


def test_a_missing_file_is_not_taken_for_the_body(run):
    result = run(*CALL, "--body", "reqest.json", task=MODEL_TASK)
    assert (result.exit_code, "reqest.json cannot be read" in result.stderr) == (2, True)
