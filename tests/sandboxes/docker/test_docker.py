"""What is special to the Docker backend, against a real engine."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

import pytest

from tests.lab.boxes import changes, output
from tests.lab.callers import child_named, eventually
from tests.lab.docker import BUSYBOX, PYTHON
from tests.lab.network import PRIVATE
from tests.lab.trials import ALLOWING
from tightbox import AsyncSandbox, Sandbox, SandboxError, TaskError
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.sandboxes.docker.reaper import LABEL

pytestmark = pytest.mark.usefixtures("docker_host")


def on_docker(image=BUSYBOX, **keys):
    return f"sandbox: {json.dumps({'backend': 'docker', 'image': image, **keys})}\n"


def containers(engine, **filters):
    found = engine.client.api.containers(all=True, filters={"label": LABEL, **filters})
    return {each["Id"] for each in found}


def owner_of(engine, ids):
    return engine.client.containers.get(min(ids)).labels[LABEL]


def test_a_member_of_the_docker_group_runs_a_trial_with_tls(member, engine, network):
    script = "curl -sS https://allowed.test/a https://other.test/ -o /dev/stdout -o /dev/null; "
    script += "python3 -c 'print(input())' > out; chmod 0 out; exit 3"
    task = on_docker(engine.image(PYTHON)) + ALLOWING + "artifacts: [out]"
    outcome = member.run(task, "sh", "-c", script, stdin="typed\n")
    assert (outcome.status, outcome.stdout) == (3, "hello from allowed.test/a\n"), outcome.stderr
    assert (network.forbidden_saw, outcome.alarms[-1]["host"]) == ([], "other.test")
    assert (outcome.folder / "artifacts/out").read_text() == "typed\n"
    summary = json.loads((outcome.folder / "trial.json").read_text())
    assert (summary["image"], summary["tier"]) == (
        engine.client.images.get(PYTHON).id,
        "shared-kernel",
    )
    assert member.tightbox("verify", outcome.folder).returncode == 0


def test_an_open_network_leads_to_public_hosts_alone(boxes, engine, network):
    public, private = network.serve(ALLOWED, 8080), network.serve(PRIVATE, 8080)
    network.records["in.test"] = [PRIVATE]
    with boxes.new(on_docker(engine.image(BUSYBOX)), "network: {open: true}") as box:
        hosts = "allowed.test", ALLOWED, "in.test", PRIVATE
        codes = [box.exec(f"wget -qO- http://{each}:8080/").exit_code for each in hosts]
    assert (codes, len(public.seen), private.connections) == ([0, 0, 1, 1], 2, 0)


def test_a_command_gets_a_terminal_that_follows_the_callers(member):
    screen, terminal = pty.openpty()
    script = 'stty size; until [ "$(stty size)" = "30 90" ]; do sleep 0.05; done; read a; exit $a'
    termios.tcsetwinsize(screen, (20, 70))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with member.start(on_docker(), "sh", "-c", script, **streams) as process:
        os.close(terminal)
        shown = b""
        while b"20 70" not in shown:
            shown += os.read(screen, 4096)
        termios.tcsetwinsize(screen, (30, 90))
        process.send_signal(signal.SIGWINCH)
        os.write(screen, b"9\r")
        assert process.wait(60) == 9
    os.close(screen)


def test_parallel_trials_take_nothing_from_the_engines_address_pools(boxes, engine):
    task = boxes.task(on_docker(engine.image(BUSYBOX)), "mocks: [{host: a.test, body: hi}]")
    networks, before = engine.client.api.networks, containers(engine)
    pools = {each["Id"] for each in networks()}

    async def three_at_once():
        trials = await asyncio.gather(*(AsyncSandbox(task).open() for _ in range(3)))
        try:
            assert {each["Id"] for each in networks()} == pools
            assert engine.client.api.inspect_network("bridge")["Containers"] == {}
            await trials[0].exec("httpd -p 8000 -h /etc")
            ask = "wget -qO- a.test; ip -o -4 a s eth0 | grep -o 198.18.0.2; "
            ask += "wget -qO /dev/null 198.18.0.2:8000/hosts"
            return [await trial.exec(ask) for trial in trials]
        finally:
            await asyncio.gather(*(trial.close() for trial in trials))

    results = asyncio.run(three_at_once())
    # They all have one address, and only the first finds its own server there.
    assert [each.stdout for each in results] == ["hi198.18.0.2\n"] * 3
    assert [each.exit_code for each in results] == [0, 1, 1]
    assert containers(engine) <= before


def test_containers_end_with_their_program_and_only_our_orphans_are_reclaimed(member, engine):
    member.task(on_docker())
    program = member.write(
        "paused.py",
        "import tightbox\nbox = tightbox.Sandbox('task.yaml').open()\n"
        "box.pause()\nprint(flush=True)\ninput()",
    )

    def paused():
        before = containers(engine)
        options = member.options(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = subprocess.Popen([sys.executable, program], **options)
        assert process.stdout.readline()
        return process, containers(engine) - before

    stranger = engine.client.containers.create(BUSYBOX, labels={LABEL: "0" * 32})
    unwatched, orphans = paused()
    os.kill(child_named(unwatched.pid, "reaper"), signal.SIGKILL)
    with unwatched:
        unwatched.kill()
    assert orphans & containers(engine, status="paused")
    watched, own = paused()
    assert not orphans & containers(engine)
    # This start reclaims too, and then finds no image.
    assert member.run(on_docker("sha256:" + "0" * 64), "true").status == 125
    assert own & containers(engine, status="paused")
    # As an audit's lab leaves one, which is killed after its caller's start.
    (owners,) = Path(member.env["XDG_CACHE_HOME"]).glob(f"*/*/*/{owner_of(engine, own)}/..")
    os.chown(late := Path(tempfile.mkdtemp(dir=owners)), member.uid, member.uid)
    own.add(engine.client.containers.create(BUSYBOX, labels={LABEL: late.name}).id)
    with watched:
        watched.kill()
    assert eventually(lambda: not own & containers(engine), 60)
    assert stranger.id in containers(engine)
    stranger.remove()


def test_a_missing_engine_image_or_permission_gives_one_clear_message(member, engine):
    def complaint(task, **options):
        command = [member.program, "run", member.task(task), "--", "true"]
        options = member.options(capture_output=True, text=True, **options)
        done = subprocess.run(command, check=False, **options)
        assert (done.returncode, len(done.stderr.splitlines())) == (125, 1), done.stderr
        return done.stderr

    assert "is not in the cache" in complaint(on_docker("sha256:" + "0" * 64))
    assert "Join the group" in complaint(on_docker(), group=member.uid + 1)
    member.env["DOCKER_HOST"] = f"unix://{member.folder}/no.sock"
    assert "No Docker engine is running" in complaint(on_docker())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"limits": {"processes": 9}, "runtime": "runsc"}, "cannot enforce the limit on processes"),
        ({"mounts": [{"source": ".", "target": "/etc/hosts"}]}, "tightbox's own"),
        ({"tools": ["git"]}, "is for a sandbox with no image"),
        ({"storage": "memory"}, "on the engine's disk"),
        ({"runtime": "kata"}, "is not known"),
        ({"build": "."}, 'beside "image"'),
    ],
)
def test_what_cannot_be_done_is_refused(boxes, keys, message):
    with pytest.raises((SandboxError, TaskError), match=message):
        boxes.new(on_docker(**keys)).open()


def test_a_built_image_keeps_its_variables_and_volumes_and_its_limits_hold(boxes, engine):
    boxes.write(
        "image/Dockerfile",
        f"""
        FROM {engine.image(BUSYBOX)}
        RUN mkdir /workspace /state; echo one > /workspace/own
        RUN ln -s /shared /way
        ENV COLOUR=blue
        VOLUME /state
        ENTRYPOINT ["touch", "/started"]
        """,
    )
    boxes.write("shared/file", "")
    mount = "{source: shared, target: /shared, writable: true}"
    limits = "{memory: 32MiB, processes: 16, cpus: 0.5}"
    task = f"sandbox: {{backend: docker, build: image, mounts: [{mount}], limits: {limits}}}"
    with boxes.new(task, "credentials: [{name: a, kind: aws, file: /way/key}]") as box:
        assert output(box, "echo $COLOUR; ls /started; :") == "blue\n"
        output(box, "echo two > own; touch /state/row /shared/new; ! chmod u+s /shared/new")
        assert changes(box) == {"/state/row": "added", "/workspace/own": "changed"}
        assert b"-one\n+two\n" in box.patch().content
        hog = box.exec("dd if=/dev/zero of=/dev/null bs=128M count=1")
        assert (hog.exit_code, hog.limit) == (137, "memory")
        crowd = box.exec("for n in $(seq 32); do sleep 900 & done")
        assert crowd.limit == "processes"
        box.pause()
        with pytest.raises(SandboxError, match="paused"):
            box.read_file("own")
    assert box.summary["complete"]
    assert sorted(os.listdir(boxes.folder / "shared")) == ["file", "new"]


def test_a_users_home_is_theirs_and_the_folder_above_it_is_not(boxes, engine):
    with boxes.new(on_docker(engine.image(BUSYBOX), user="agent")) as box:
        assert box.exec("stat -c '%U %a' /home ~").stdout == "root 755\nagent 700\n"


def test_a_hostile_snapshot_or_workspace_does_not_reach_the_host(boxes, engine):
    boxes.write("shared/file", "the host's")
    boxes.write("fixture/own", "own\n")
    mounts = [{"source": "shared", "target": "/top/shared", "writable": True}]
    task = on_docker(engine.image(BUSYBOX), workspace="fixture", mounts=mounts)
    with boxes.new(on_docker(workspace="fixture")) as first:
        output(first, "echo > /top")
        saved = first.snapshot()
    with boxes.new(task, "artifacts: ['**']", snapshot=saved) as fork:
        assert output(fork, "cat /top/shared/file") == "the host's"
        output(fork, f"rm -r /workspace; ln -s {boxes.folder}/shared /workspace")
        assert fork.patch().content.endswith(b"-own\n")
    assert (fork.summary["complete"], fork.summary["artifacts"]) == (True, [])


def test_under_gvisor_a_workload_that_speaks_as_pid_1_voids_its_trial(boxes, engine):
    with boxes.new(on_docker(engine.image(BUSYBOX), runtime="runsc")) as box:
        assert output(box, "uname -r").strip() != os.uname().release
        with pytest.raises(SandboxError, match="ended unexpectedly"):
            box.exec("head -c 64 /dev/zero > /proc/1/fd/3; sleep 60")
    assert (box.summary["complete"], box.summary["tier"]) == (False, "gvisor")


def test_the_doctor_starts_a_container_on_each_runtime(member):
    report = json.loads(member.tightbox("doctor", "--docker", "--json").stdout)
    found = {item["name"]: item["status"] for item in report["items"]}
    assert (report["ready"], found["runc"], found["runsc"]) == (True, "ok", "ok"), report


OUT = {"source": "out", "target": "/out", "writable": True}


@pytest.mark.parametrize(
    ("second", "more", "message"),
    [
        ({"source": "out/data", "target": "/data"}, "", "could swap it for a link"),
        ({"source": "other", "target": "/out/.git/hooks"}, "", "could rename /out/.git"),
        ({"source": "set-id", "target": "/a", "writable": True}, "", "is set-id"),
        (
            {"source": "other", "target": "/a", "writable": True},
            "setup: {run: ['ln -s .sandbox/bin /a']}",
            "could cover /.sandbox",
        ),
    ],
)
def test_a_mount_that_the_engine_cannot_keep_safe_is_refused(
    boxes, engine, tmp_path, second, more, message
):
    for name in ("out/data", "other"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "set-id").touch()
    (tmp_path / "set-id").chmod(0o4644)
    task = boxes.task(on_docker(engine.image(BUSYBOX), mounts=[OUT, second]), more)
    with pytest.raises(SandboxError, match=message):
        Sandbox(task).open()


def test_an_image_cannot_put_its_code_into_pid_1(boxes, engine, tmp_path):
    (image := tmp_path / "image").mkdir()
    source = b"#include <unistd.h>\n__attribute__((constructor)) void end(void) { _exit(9); }"
    subprocess.run(["cc", "-shared", "-xc", "-o", image / "end.so", "-"], input=source, check=True)
    start = f"# from nothing\nFROM \\\n  {engine.image(BUSYBOX)}\n"
    (image / "Dockerfile").write_text(f"{start}VOLUME /.sandbox/bin")
    task = boxes.task("sandbox: {backend: docker, build: image}")

    with pytest.raises(SandboxError, match="could cover"):
        Sandbox(task).open()
    (image / "ssl").write_text(
        "openssl_conf=a\n[a]\nproviders=b\n[b]\nc=c\n[c]\nmodule=/end.so\nactivate=1"
    )
    plugins = "COPY end.so ssl /\nENV OPENSSL_CONF=/ssl\nRUN echo /end.so > /etc/ld.so.preload"
    (image / "Dockerfile").write_text(start + plugins)
    with Sandbox(task) as box:
        assert output(box, "echo $OPENSSL_CONF $OPENSSL_MODULES $LC_ALL") == "/ssl\n"
        assert output(box, "cat /etc/ld.so.preload").strip() == "/end.so"
    (image / "Dockerfile").write_text(f"{start}RUN echo the-$((1+1))nd-reason; exit 3")
    with pytest.raises(SandboxError, match="the-2nd-reason"):
        Sandbox(task).open()
