"""The manual's YAML loads, its Python runs, and its commands parse."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import typer

from tests.docs.manual import MANUAL, blocks_in, code_spans_of, name_of
from tests.lab.docker import BUSYBOX
from tightbox import Sandbox, load_ceiling, load_compose, load_task
from tightbox.cli.main import app

PYTHON = blocks_in("python")
# These need more than a task, so each has a test of its own. The second is in test_tutorial.py.
NEEDS_AN_ENGINE = "docs/guides/docker.md"
NEEDS_A_CERTIFICATE = "docs/guides/certification.md"


def only(language, page):
    (block,) = [block for block in blocks_in(language) if block.page == page]
    return block


def compose_file():
    (block,) = [block for block in blocks_in("yaml") if block.file_name == "compose.yaml"]
    return block.text


def run_python(source, folder, **variables):
    (folder / "example.py").write_text(source)
    command, env = [sys.executable, "example.py"], os.environ | variables
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def project(tmp_path):
    """A folder with the files that the examples name."""
    for name in ("fixture", "grader", "data", "environment"):
        (tmp_path / name).mkdir()
    (tmp_path / "environment/Dockerfile").write_text("FROM scratch\n")
    (tmp_path / "fixture/agent").write_text("#!/bin/sh\n")
    (tmp_path / "fixture/agent").chmod(0o755)
    (tmp_path / "calls.har").write_text('{"log": {"version": "1.2", "entries": []}}')
    (tmp_path / "task.yaml").write_text("version: 1\nsandbox: {workspace: ./fixture}\n")
    return tmp_path


@pytest.mark.parametrize("block", blocks_in("yaml"), ids=str)
def test_yaml_loads_as_the_file_that_it_claims_to_be(block, project):
    path = project / block.file_name
    is_part_of_a_task = path.name == "task.yaml" and not re.search(r"(?m)^version:", block.text)
    path.write_text(f"version: 1\n{block.text}" if is_part_of_a_task else block.text)
    load = {
        "task.yaml": load_task,
        "ceiling.yaml": load_ceiling,
        "compose.yaml": lambda path: load_compose(path, {"SAMPLE_METADATA_FLAG": "a"}),
    }
    load[path.name](path)


@pytest.mark.parametrize("block", blocks_in("json"), ids=str)
def test_json_parses(block):
    json.loads(block.text)


@pytest.mark.parametrize(
    "block",
    [block for block in PYTHON if block.page not in (NEEDS_AN_ENGINE, NEEDS_A_CERTIFICATE)],
    ids=str,
)
def test_python_runs(block, project):
    run_python(block.text, project)


def test_the_handler_answers_a_request(project):
    (project / "service.py").write_text(only("python", "docs/guides/mocks.md").text)
    task = project / "task.yaml"
    task.write_text("version: 1\nmocks: [{host: a.test, handler: 'service.py:handle'}]\n")
    with Sandbox(task) as box:
        assert json.loads(box.exec("curl -s https://a.test/new").stdout) == {"path": "/new"}


# Only root can start an engine. For everyone, test_names.py resolves what this example imports.
if os.geteuid() == 0:

    def test_the_compose_example_runs(project, engine):
        stand_in = engine.image(BUSYBOX)
        (project / "compose.yaml").write_text(re.sub(r"(?<=image: ).*", stand_in, compose_file()))
        run_python(only("python", NEEDS_AN_ENGINE).text, project, **engine.env)


def tightbox_commands(block):
    """The arguments of each `tightbox` command in a shell block, up to a pipe or redirection."""
    lines = block.text.replace("\\\n", " ").splitlines()
    for line in (line.removeprefix("$ ") for line in lines):
        if line.startswith("tightbox "):
            words = shlex.split(line, comments=True)[1:]
            ends = [index for index, word in enumerate(words) if word in ("|", ">", "&&")]
            yield words[: min(ends, default=None)]


def find_command(words):
    """The subcommand that the first words name, and the words after them."""
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        command, words = command.get_command(None, words[0]), words[1:]
    return command, words


@pytest.mark.parametrize("block", blocks_in("sh", "console"), ids=str)
def test_commands_parse(block):
    for words in tightbox_commands(block):
        command, arguments = find_command(words)
        if "--help" not in arguments:
            command.make_context(command.name, arguments)


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_commands_in_prose_have_their_options(page):
    subcommands = typer.main.get_command(app).list_commands(None)
    for span in code_spans_of(page):
        if re.match(rf"tightbox [a-z]+\b(?! seal)|({'|'.join(subcommands)}) --", span):
            command, words = find_command(span.removeprefix("tightbox ").split())
            known = {"--help", *(name for option in command.params for name in option.opts)}
            assert {word for word in words if re.match(r"--\w", word)} <= known, span
