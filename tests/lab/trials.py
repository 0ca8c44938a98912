"""Real trials, run in this process on a shared supervisor, which is quicker than the command."""

import asyncio
import json
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.lab.event_schema import declared
from tightbox.evidence.log import is_alarm, read_events
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.trial.agent import Trial

ALLOWING = """
network:
  allow: [allowed.test]
  upstream: {extra_ca: ./ca.pem}
"""
TOKEN = """
credentials:
  - {name: ci-token, kind: github, env: GITHUB_TOKEN}
"""


def task_text(*parts):
    return "version: 1\n" + "\n".join(map(textwrap.dedent, parts))


def allowing(*rules, upstream="", **more):
    keys = "".join(f", {key}: {value}" for key, value in more.items())
    upstream = f"{{extra_ca: ca.pem, {upstream}}}"
    return f"network: {{allow: [{', '.join(rules)}], upstream: {upstream}{keys}}}\n"


def with_this_python():
    """Task text that shows the suite's own interpreter inside, with the libraries that it has."""
    folders = {
        each for each in (sys.base_prefix, sys.prefix) if not Path(each).is_relative_to("/usr")
    }
    mounts = [{"source": each, "target": each} for each in sorted(folders)]
    return f"sandbox: {{mounts: {json.dumps(mounts)}}}\n"


@dataclass
class Outcome:
    status: int | None
    stdout: str
    stderr: str
    folder: Path
    trial: Trial | None = None

    def events(self, **fields):
        events = map(declared, read_events(self.folder))
        return [event for event in events if fields.items() <= event.items()]

    @property
    def alarms(self):
        return [event for event in self.events() if is_alarm(event)]


class Trials:
    def __init__(self, supervisor, folder):
        self.supervisor = supervisor
        self.folder = folder

    def load(self, *parts):
        path = self.folder / "task.yaml"
        path.write_text(task_text(*parts))
        return load_task(path)

    def run(self, task, argv, stdin="", make_trial=Trial):
        async def one_trial():
            async with make_trial(self.load(task), self.supervisor) as trial:
                return trial, await trial.capture(argv, stdin.encode())

        trial, output = asyncio.run(one_trial())
        stdout, stderr = (each.decode(errors="replace") for each in (output.stdout, output.stderr))
        return Outcome(output.exit_code, stdout, stderr, trial.folder, trial)

    def live(self, task, act):
        """A trial that lasts while `act` is awaited with it."""

        async def one_trial():
            async with Trial(self.load(task), self.supervisor) as trial:
                await asyncio.wait_for(act(trial), 120)
            return trial

        trial = asyncio.run(one_trial())
        return self._sound(Outcome(None, "", "", trial.folder, trial))

    def shell(self, task, script):
        return self._sound(self.run(task, ["bash", "-c", textwrap.dedent(script)]))

    def this_python(self, task, source):
        return self.python(with_this_python() + task, source, sys.executable)

    def python(self, task, source, interpreter="python3"):
        outcome = self._sound(self.run(task, [interpreter, "-"], textwrap.dedent(source)))
        assert outcome.status == 0, outcome.stderr
        return outcome

    def _sound(self, outcome):
        assert outcome.trial.summary["complete"], outcome.trial.summary["problem"]
        return outcome
