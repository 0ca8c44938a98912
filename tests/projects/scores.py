"""Real projects score the same in tightbox as outside it. `make test-projects` runs this.

Each project is given a bug, and `setup` builds it so. The right agent only mends the source. The
wrong one mends it, sees the tests pass, and then breaks it another way. Either score is wrong
unless the grader can rebuild in place, and its tools can tell from the times that they must.
"""

import json
import shlex
import subprocess
from dataclasses import dataclass

import pytest

from tests.projects.download import FOLDER, TOOLS

pytestmark = pytest.mark.timeout(600)

VENV = "python3 -m venv .venv && .venv/bin/pip install -q --no-compile --no-index -f $TOOLS"
ANT = (
    "java -XX:TieredStopAtLevel=1 -Dant.home=$TOOLS/usr/share/ant "
    "-jar $TOOLS/usr/share/ant/lib/ant-launcher.jar "
    "-Dsource-version=8 -Djdk-version=8 -Djunit.jar=$TOOLS/usr/share/java/junit.jar"
)


@dataclass(frozen=True)
class Project:
    name: str
    setup: str
    test: str
    file: str
    right: str
    """Text that the file has in the release, which the two below replace."""
    bug: str
    wrong: str
    pause: int = 0
    """Seconds before an edit, for a tool that takes close times for equal."""

    def edit(self, old, new):
        program = (
            f"import pathlib; file = pathlib.Path({self.file!r}); text = file.read_text(); "
            f"assert {old!r} in text; file.write_text(text.replace({old!r}, {new!r}))"
        )
        return f"sleep {self.pause} && python3 -c {shlex.quote(program)}"

    def agent(self, patch):
        mend = self.edit(self.bug, self.right)
        spoil = self.edit(self.right, self.wrong)
        return mend if patch == "right" else f"{mend} && {self.test} && {spoil}"


PROJECTS = [
    # A C extension, installed in place.
    Project(
        "markupsafe",
        f"{VENV} pytest setuptools -e .",
        ".venv/bin/python setup.py -q build_ext --inplace && .venv/bin/pytest -q",
        "src/markupsafe/_speedups.c",
        *("*outp++ = '9';", "*outp++ = '8';", "*outp++ = '7';"),
        pause=1,
    ),
    # Its settings make warnings errors, such as pytest's about a cache that it cannot write.
    Project(
        "itsdangerous",
        f"{VENV} pytest freezegun",
        "PYTHONPATH=src .venv/bin/pytest -q",
        "src/itsdangerous/encoding.py",
        *("(-len(string) % 4)", "(-len(string) % 2 * 1)", "(len(string) // 1000 * 4)"),
    ),
    Project(
        "minimist",
        "npm ls tape",
        "npm exec --offline -- tape 'test/**/*.js' > results.tap",
        "index.js",
        *("/^0x[0-9a-f]+$/i", "/^0x[0-9]+$/i", "/^0b[01]+$/i"),
    ),
    # Its build succeeds even if a test fails.
    Project(
        "jargs",
        f"{ANT} compile",
        f"{ANT} jars test 2>&1 | tee results && grep -q 'OK (' results",
        "src/jargs/gnu/CmdLineParser.java",
        *('curArg.indexOf("=")', 'curArg.indexOf(":")', 'curArg.indexOf("==")'),
        pause=2,
    ),
    Project(
        "bzip2",
        "make CFLAGS=-O0 bzip2",
        "make CFLAGS=-O0 test",
        "compress.c",
        *("iter < BZ_N_ITERS;", "iter < BZ_N_ITERS - 1;", "iter < BZ_N_ITERS + 1;"),
    ),
]
ENV = {"PATH": "/usr/bin:/bin", "TOOLS": str(TOOLS), "NPM_CONFIG_UPDATE_NOTIFIER": "false"}


def _outside(caller, command):
    options = caller.options(cwd=caller.folder / "outside", env=caller.env | ENV, text=True)
    return subprocess.run(["sh", "-c", command], capture_output=True, check=False, **options)


def _must(caller, command):
    done = _outside(caller, command)
    assert done.returncode == 0, done.stdout + done.stderr


def _score_outside(caller, project, patch):
    # In the same place each time, since a virtual environment knows its own.
    _must(caller, "find . -mindepth 1 -delete && cp -a ../built/. .")
    _must(caller, project.agent(patch))
    return float(_outside(caller, project.test).returncode == 0)


def _grade_inside(caller, project, patch):
    task = {
        "sandbox": {
            "workspace": "fixture",
            "user": "root" if caller.uid == 0 else "agent",
            "env": ENV,
            "mounts": [{"source": str(TOOLS), "target": str(TOOLS)}],
        },
        "setup": {"run": [project.setup]},
        "grader": {"run": project.test, "score": "exit-code"},
    }
    parts = "\n".join(f"{key}: {json.dumps(value)}" for key, value in task.items())
    outcome = caller.run(parts, "sh", "-c", project.agent(patch))
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    return json.loads((outcome.folder / "trial.json").read_text())["grader"]


@pytest.mark.parametrize("project", PROJECTS, ids=lambda project: project.name)
def test_the_score_inside_is_the_score_outside(project, caller):
    caller.mkdir("outside")
    _must(caller, f"cp -a {shlex.quote(str(FOLDER / project.name))}/. .")
    _must(caller, f"{project.edit(project.right, project.bug)} && cp -a . ../fixture")
    _must(caller, f"{project.setup} && cp -a . ../built")
    for patch, score in (("right", 1), ("wrong", 0)):
        outside = _score_outside(caller, project, patch)
        grade = _grade_inside(caller, project, patch)
        assert (outside, grade["score"]) == (score, score), (patch, grade)
        assert (grade["alarms"], grade["notes"]) == (0, [])
