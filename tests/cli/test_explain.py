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

    def invoke(*arguments, task=TASK):
        (tmp_path / "task.yaml").write_text(task)
        return CliRunner().invoke(app, [str(tmp_path / "task.yaml"), *arguments])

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
