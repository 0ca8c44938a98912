import asyncio
import os
import subprocess

import pytest

from tests.clients.needs import require
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.readers.task import open_task, read_task
from tightbox.audits.verdict import Inconclusive
from tightbox.sandboxes.baseline.git_folders import GIT, find_checkouts
from tightbox.sandboxes.trial.setup import Preparation

COMMIT = 'c() { seq 200 > a; echo $1 >> a; git add a; git commit -qm "$(cat a)"; }; '


def detections(name, task):
    """What one analyser finds. A gap is raised only if it finds nothing."""
    (analyser,) = (each for each in ANALYSERS if each.id == name)
    config, found = task.sandbox, []
    try:
        is_built = task.setup or config.rootfs or config.tools or config.has_image
        if is_built or (config.workspace and find_checkouts(task, [GIT])):
            with open_task(task) as workload:
                assert not workload.unknowns
                found.extend(analyser.analyse(workload))
        else:
            found.extend(analyser.analyse(read_task(task)))
    except Inconclusive:
        if not found:
            raise
    return found


@pytest.fixture
def shell(tmp_path):
    require("git")
    people = {f"GIT_{a}_{b}": "a" for a in ("AUTHOR", "COMMITTER") for b in ("NAME", "EMAIL")}
    variables = {"PATH": os.defpath, "HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1", **people}

    def run(*steps):
        script = COMMIT + "; ".join(steps)
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=variables, check=True)

    return run


@pytest.fixture
def built(supervisor):
    def build(task):
        asyncio.run(Preparation(task, supervisor).baseline()).release()
        return task

    return build
