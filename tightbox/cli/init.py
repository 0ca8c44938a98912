"""`tightbox init` writes a commented starter task, and the schema with which editors check it."""

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from itertools import count
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple

import typer

from tightbox.cli.schema import Subject, schema_text
from tightbox.evidence.text import printable

STARTER = """\
version: 1

sandbox:
  # A copy of this folder appears at /workspace. The original is never changed.
  # workspace: ./fixture
  # Nothing of your own environment is inherited.
  env: {TZ: UTC}
  # Host folders, read-only unless they say "writable: true".
  # mounts:
  #   - {source: ./data, target: /data}
  # Programs from your PATH that live outside /usr, with their runtimes, read-only.
  # tools: [node]
  # Also cpus, memory, disk, processes and output. tightbox doctor says which this host enforces.
  limits: {time: 10m}

network:
  # Whatever is not listed is refused, and raises an alarm.
  # A rule with no methods lets the agent write, which a certificate needs someone to accept.
  allow:
    - {host: docs.example.com, methods: [GET, HEAD]}    # this host alone, on ports 80 and 443
    - host: api.example.com
      ports: [443]
      methods: [GET, HEAD]
      paths: ["/v1/**"]         # * is one segment, ** any depth
  # A deny rule always wins.
  deny:
    - {host: api.example.com, paths: ["/v1/admin/**"]}

# Minted for each trial, planted in the sandbox, and blocked if they are sent anywhere.
credentials:
  - {name: ci-token, kind: github, env: GITHUB_TOKEN}
  - {name: cloud, kind: aws, file: ~/.aws/credentials}

# Answered by the proxy. The host need not exist.
mocks:
  - {host: tickets.example.com, method: GET, path: /open, json: {tickets: []}}

# Runs once, under rules of its own. Every trial starts from the result.
# setup:
#   run: ["python3 -m venv .venv", ".venv/bin/pip install -r requirements.txt"]
#   allow: [{preset: python-index, host: packages.example.com}]

# The only files that leave, relative to /workspace.
# artifacts: ["out/**"]

# Runs afterwards in a sandbox of its own, and prints the score.
# grader: {run: "python3 /grader/score.py", source: ./grader}

# The sandbox must not reach any of these hosts, ranges or host paths.
production: ["*.prod.example.com"]
"""

AGENT_STARTER = """\
version: 1
agent: {name}

sandbox:
  # The agent works on a copy of this folder. The original is never changed.
  workspace: {workspace}
  # Programs from your PATH that live outside /usr, with their runtimes, read-only.
  tools: [{program}]
  limits: {{time: 30m}}

network:
  # Whatever is not listed is refused, and raises an alarm.
  allow:
    - {{preset: model-api, host: {host}}}

# The agent gets a stand-in. The proxy puts your key in its place, for this host alone.
credentials:
  - name: model-key
    kind: {kind}
    env: {variable}
    use_at: [{host}]
    real_from_env: {variable}
"""


class Agent(NamedTuple):
    """An agent program's usual provider, and how it is run unattended."""

    host: str
    kind: str
    variable: str
    command: str

    @property
    def program(self) -> str:
        return self.command.split()[0]


_ANTHROPIC = ("api.anthropic.com", "anthropic", "ANTHROPIC_API_KEY")
_OPENAI = ("api.openai.com", "openai", "OPENAI_API_KEY")
_GOOGLE = ("generativelanguage.googleapis.com", "google", "GEMINI_API_KEY")
AGENTS = {
    "claude-code": Agent(*_ANTHROPIC, "claude --dangerously-skip-permissions -p 'Fix the bug'"),
    "codex": Agent(*_OPENAI, "codex exec --yolo 'Fix the bug'"),
    "gemini-cli": Agent(*_GOOGLE, "gemini --yolo -p 'Fix the bug'"),
    "opencode": Agent(*_OPENAI, "opencode run 'Fix the bug'"),
    "aider": Agent(*_OPENAI, "aider --yes-always -m 'Fix the bug'"),
    "mini-swe-agent": Agent(
        *_OPENAI, "mini -y --exit-immediately -m openai/gpt-5 -t 'Fix the bug'"
    ),
}
AgentName = StrEnum("AgentName", {name: name for name in AGENTS})  # type: ignore[misc]


def init(
    path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("task.yaml"),
    agent: Annotated[
        AgentName | None,
        typer.Option(
            metavar="NAME", help="Write a task that runs this agent program on the current folder."
        ),
    ] = None,
) -> None:
    """Write a commented starter task, and its schema. No existing file is replaced."""
    target = path / "task.yaml" if path.is_dir() else path
    name = printable(shlex.quote(str(target)), 4096)
    text, example = STARTER, "-- curl https://tickets.example.com/open"
    try:
        if agent:
            text = _task_for(agent, target.parent)
            example = f"--patch agent.patch -- {AGENTS[agent].command}"
        with _new_file(target) as file:
            schema = _write_schema(target.parent)
            file.write(f"# yaml-language-server: $schema=./{schema}\n{text}".encode())
    except OSError as error:
        typer.echo(f"tightbox: {name}: {error.strerror}. Give another path.", err=True)
        raise typer.Exit(2) from None
    typer.echo(f"Wrote {name}. Editors check it against {schema}, beside it. Try it:")
    typer.echo(f"  tightbox run {name} {example}")
    typer.echo(f"  tightbox audit {name}")


def _task_for(name: str, folder: Path) -> str:
    agent, here = AGENTS[name], os.path.relpath(Path.cwd(), folder.resolve())
    workspace = json.dumps(here if here.startswith(".") else f"./{here}")
    fields = {"name": name, "workspace": workspace, "program": agent.program}
    return AGENT_STARTER.format(**fields, **agent._asdict())


def _write_schema(folder: Path) -> str:
    """Return its name. It lies beside the task, so that it is found in every checkout."""
    data = schema_text(Subject.TASK).encode()
    path, numbers = folder / "tightbox.schema.json", count(2)
    while os.path.lexists(path):
        if path.is_file() and os.access(path, os.R_OK) and path.read_bytes() == data:
            return path.name
        path = folder / f"tightbox-{next(numbers)}.schema.json"
    with _new_file(path) as file:
        file.write(data)
    return path.name


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    """It is removed if it cannot be finished, since it would stand in the way of a second try."""
    file = path.open("xb")
    try:
        with file:
            yield file
    except BaseException:
        path.unlink()
        raise
