"""Slower tests of batches on Ray, which run only when this file is named."""

import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.batches.lists import results_of
from tests.lab import ray as lab
from tests.lab.callers import Caller
from tightbox.system import syscalls

pytestmark = pytest.mark.timeout(600)

KEYS = ("real-key-of-the-first-node", "real-key-of-the-second-node")
TASK = """
sandbox: {workspace: fixture}
network: {allow: [{preset: model-api, host: api.test}]}
credentials:
  - {name: model, kind: openai, env: MODEL_KEY, use_at: [api.test], real_from_env: REAL_KEY}
grader: {run: "echo 1"}
artifacts: ["out/**"]
"""


def test_ordinary_users_cluster_refuses_the_node_whose_key_is_in_the_fixture(scratch, monkeypatch):
    driver = Caller("ordinary", scratch)

    def start_as_the_driver(command, *, preexec_fn, env, **options):
        def become():
            preexec_fn()
            os.chown(env["HOME"], driver.uid, driver.uid)
            os.setgroups([])
            os.setgid(driver.uid)
            os.setuid(driver.uid)

        return subprocess.Popen(command, preexec_fn=become, env=env, **options)

    if driver.switches:
        starter = SimpleNamespace(Popen=start_as_the_driver, DEVNULL=subprocess.DEVNULL)
        monkeypatch.setattr(lab, "subprocess", starter)
    (driver.mkdir("fixture") / "notes").write_text(KEYS[0])
    task = driver.task(TASK)
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        syscalls.mount("tmpfs", folder, "tmpfs", 0, "mode=1777")
        try:
            with lab.Cluster(Path(folder), [driver.folder, driver.home]) as cluster:
                breached, sound = (cluster.add_node(REAL_KEY=key) for key in KEYS)
                for machine in (cluster.head, breached, sound):
                    machine.wait_until_up()
                options = cluster.as_driver(driver)
                join = options["preexec_fn"]

                def join_as_the_driver():
                    join()
                    if driver.switches:
                        os.setgroups([])
                        os.setgid(driver.uid)
                        os.setuid(driver.uid)

                arguments = ("--ray", lab.ADDRESS, "--repeat", "3", "--out", "out", "--", "true")
                done = subprocess.run(
                    [driver.program, "batch", task, *arguments],
                    **options | {"preexec_fn": join_as_the_driver},
                    cwd=driver.folder,
                    capture_output=True,
                    text=True,
                    timeout=300,
                    check=False,
                )
        finally:
            syscalls.detach_mount(folder)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "The pre-flight is breached" in done.stdout
    assert KEYS[0] not in done.stdout + done.stderr
    results = results_of(driver.folder / "out").values()
    assert {each["node"].partition("/")[0] for each in results} == {sound.address}
    assert driver.tightbox("verify", "out", "--key", "out/keys").returncode == 0
