"""Moments that are too short for a random kill or a random full disk to be sure to hit."""

import errno
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.endurance.ill_timed import Orphaned
from tests.lab.callers import PROJECT, eventually
from tightbox import SandboxError
from tightbox.evidence import seal
from tightbox.evidence.verify import verify_trial
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.agent import Trial


def test_a_sandbox_whose_fork_server_died_while_it_was_built_never_runs(trials, monkeypatch):
    # The next fork server's start would kill its commands, and the trial would seal as complete.
    class IllTimed(Trial):
        def _make_spec(self):
            return Orphaned(**vars(super()._make_spec()))

    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    with Supervisor() as trials.supervisor:
        with pytest.raises(SandboxError, match="fork server ended"):
            trials.run("", ["true"], make_trial=IllTimed)
        assert trials.shell("", "true").status == 0


def test_a_caller_that_is_killed_while_it_claims_its_cgroups_leaves_none(me):
    program = """
        import os
        from tightbox.sandboxes.cgroups import root
        from tightbox.sandboxes.supervisor import Supervisor

        def die(folder=""):
            print(folder, flush=True)
            os.kill(os.getpid(), 9)

        root._admits_processes = die
        Supervisor().cgroups()
        die()  # This user gets no cgroup.
    """
    script = me.write("dying.py", textwrap.dedent(program))
    done = subprocess.run([sys.executable, script], **me.options(capture_output=True, text=True))
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert eventually(lambda: not any(map(os.path.exists, done.stdout.split())))


def test_a_trial_whose_grader_could_not_be_sealed_does_not_verify(boxes, monkeypatch):
    def write_unless_graders(path, data, write=seal.write_atomically):
        if path.parent.name == "grader":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data)

    monkeypatch.setattr(seal, "write_atomically", write_unless_graders)
    with boxes.new("grader: echo 1") as box:
        pass
    assert box.score is None
    assert "grader/: The trial has no seal" in "".join(verify_trial(box.folder).problems)
