"""Runs Harbor, as a command or in this process, and reads what it leaves."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.lab.callers import PROJECT
from tests.lab.trials import Outcome
from tightbox.audits.lab.namespace import require_lab

ENVIRONMENT = "tightbox.harbor:TightboxEnvironment"
QUIET = {
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "DOCKER_HOST": "unix:///nonexistent/docker.sock",
}


@dataclass
class Result:
    """One of Harbor's trials."""

    folder: Path

    @property
    def stored(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def reward(self):
        return ((self.stored["verifier_result"] or {}).get("rewards") or {}).get("reward")

    @property
    def error(self):
        found = self.stored["exception_info"]
        return found and f"{found['exception_type']}: {found['exception_message']}"

    @property
    def evidence(self):
        return Outcome(None, "", "", self.folder / "tightbox")

    def __repr__(self):
        logs = [*self.folder.rglob("oracle.txt"), *self.folder.rglob("test-stdout.txt")]
        return "\n".join([f"{self.folder}: {self.error}", *(e.read_text()[-1500:] for e in logs)])


def run_program(person, *command):
    """In Harbor's environment, which has tightbox's dependencies, and this checkout's code."""
    require_lab()
    env = person.env | QUIET | {"PYTHONPATH": str(PROJECT), "COLUMNS": "500"}
    options = person.options(env=env, capture_output=True, text=True, timeout=400)
    return subprocess.run([sys.executable, *map(str, command)], check=False, **options)


def harbor_run(person, tasks, *options):
    """Returns what it printed, and its trials."""
    job = person.folder / "jobs" / os.urandom(4).hex()
    command = [Path(sys.executable).with_name("harbor"), "run", "--path", tasks]
    command += ["--env", ENVIRONMENT, "--jobs-dir", job.parent, "--job-name", job.name, "--yes"]
    done = run_program(person, *command, *options)
    return done, [Result(each.parent) for each in sorted(job.glob("*/result.json"))]


def run_trial(task, /, agent=None, environment=None, **kwargs):
    """With the oracle, unless `agent` has other settings. `kwargs` are those of --ek."""
    from harbor.models.trial.config import TrialConfig
    from harbor.trial.trial import Trial

    require_lab()
    config = TrialConfig(
        task={"path": task},
        trials_dir=task.parent / "trials",
        agent=agent or {"name": "oracle"},
        environment={"import_path": ENVIRONMENT, "kwargs": kwargs, **(environment or {})},
    )

    async def run():
        await (await Trial.create(config)).run()

    asyncio.run(run())
    return Result(config.trials_dir / config.trial_name)
