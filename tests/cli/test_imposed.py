"""An imposed ceiling binds every command and the API, whatever they are given."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.lab.callers import eventually
from tightbox import SandboxError, preflight
from tightbox.batches.plan import Requirements
from tightbox.batches.ray.upload import Packer, received
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.spec import ResolvedLimits
from tightbox.system import syscalls

REACHING = "network: {allow: [allowed.test]}"


def impose(folder):
    """In a child's own mount namespace, show `folder` as /etc/tightbox beside the rest of /etc."""
    os.unshare(os.CLONE_NEWNS)
    real = Path(f"/proc/self/fd/{os.open('/etc', os.O_PATH)}")
    entries = {each.name: each for each in real.iterdir()} | {"tightbox": folder}
    syscalls.mount("tmpfs", "/etc", "tmpfs", 0, "mode=755")
    assert not os.listdir("/etc")
    for name, source in entries.items():
        place = Path("/etc", name)
        if source.is_symlink():
            place.symlink_to(os.readlink(source))
        else:
            place.mkdir() if source.is_dir() else place.touch()
            syscalls.mount(str(source), str(place), None, syscalls.MS_BIND | syscalls.MS_REC)


def test_the_machines_ceiling_binds_every_command(me):
    settings = me.mkdir("etc")
    me.write("etc/ceiling.yaml", "version: 1")
    me.write("lax.yaml", f"version: 1\n{REACHING}")
    me.write("list.jsonl", '{"task": "task.yaml", "command": "touch ran"}\n')
    me.task(REACHING)
    me.env |= {"TIGHTBOX_POLICY": "lax.yaml", "XDG_CONFIG_HOME": "/nonexistent"}

    def under_it(*words):
        options = me.options(
            capture_output=True, text=True, timeout=150, preexec_fn=lambda: impose(settings)
        )
        done = subprocess.run([me.program, *words], check=False, **options)
        assert "/etc/tightbox/ceiling.yaml" in done.stdout + done.stderr, done
        assert "imposed on this machine" in done.stdout + done.stderr
        return done.returncode

    assert under_it("run", "task.yaml", "--policy", "lax.yaml", "--", "true") == 125
    assert under_it("build", "task.yaml") == 1
    assert under_it("batch", "list.jsonl", "--out", "out") == 2
    assert under_it("doctor") == 0
    assert me.tightbox("run", "task.yaml", "--", "true").returncode == 0


def test_the_variable_binds_the_api(boxes, monkeypatch):
    monkeypatch.setenv("TIGHTBOX_POLICY", str(boxes.write("ceiling.yaml", "version: 1")))
    lax = boxes.write("lax.yaml", f"version: 1\n{REACHING}")
    with pytest.raises(SandboxError, match="named by TIGHTBOX_POLICY"):
        boxes.new(REACHING, policy=lax).open()
    with pytest.raises(ValueError, match="named by TIGHTBOX_POLICY"):
        boxes.new(ask=True)
    with boxes.new() as box, pytest.raises(SandboxError, match="named by TIGHTBOX_POLICY"):
        box.set_network(["allowed.test"])
    problem, *_ = preflight(boxes.task(REACHING), policy=lax, require="state").problems
    assert problem.startswith("blast-radius.ceiling is breached")


def test_a_ceilings_sink_gets_the_alarms_of_setup_the_agent_and_the_grader(boxes, network):
    ceiling = boxes.write("rules/ceiling.yaml", "version: 1\nalarms: [{file: alarms.jsonl}]")
    phases = "setup: curl -s http://one.test\ngrader: curl -s http://three.test; echo 1"
    with boxes.new(phases, "alarms: []", policy=ceiling) as box:
        box.exec("curl -s http://two.test")
    sink, hosts = ceiling.with_name("alarms.jsonl"), ("one.test", "two.test", "three.test")
    assert eventually(lambda: sink.exists() and all(each in sink.read_text() for each in hosts))
    granting = boxes.write("rules/ceiling.yaml", f"{ceiling.read_text()}\nmounts: [.]")
    with pytest.raises(SandboxError, match="would show the file sink"):
        boxes.new("sandbox: {mounts: [{source: rules, target: /r}]}", policy=granting).open()


@pytest.mark.parametrize("had", [{}, {"memory": "sampling"}])
def test_a_default_that_the_host_cannot_enforce_meets_no_demand(boxes, monkeypatch, had):
    of = ResolvedLimits.of
    monkeypatch.setattr(ResolvedLimits, "of", lambda limits, _, *rest: of(limits, had, *rest))
    ceiling = boxes.write("ceiling.yaml", "version: 1\nsandbox: {limits: {memory: 8GiB}}")
    with pytest.raises(SandboxError, match="cannot enforce the limit on memory"):
        boxes.new(policy=ceiling).open()


def test_a_ray_node_adds_its_own_ceiling_and_is_sent_no_sink(boxes, monkeypatch):
    data = boxes.write("data/file", "").parent
    grants = f"version: 1\n{REACHING}\nmounts: [{data}]\n"
    drivers = boxes.write("driver.yaml", grants + "alarms: [{webhook: 'https://a.test/hidden'}]")
    task = boxes.task(REACHING, "sandbox: {mounts: [{source: data, target: /data}]}")
    bundle = Packer(Requirements(), bytes).pack(load_under(task, drivers), None)
    assert b"hidden" not in b"".join(bundle.task.pieces)

    def on_a_node(ceiling):
        monkeypatch.setenv("TIGHTBOX_POLICY", str(ceiling))
        with received(bundle, bytes) as (moved, gate):
            gate.admit(None)
            return list(map(str, moved.policy.production_hosts))

    assert on_a_node(drivers) == []
    assert on_a_node(boxes.write("node.yaml", grants + "production: [db.test]")) == ["db.test"]
    with pytest.raises(SandboxError, match=r"beyond the ceiling \S+node.yaml"):
        on_a_node(boxes.write("node.yaml", "version: 1"))
    with pytest.raises(SandboxError, match="whose sinks only the driver could serve"):
        on_a_node(boxes.write("node.yaml", grants + "alarms: [{file: alarms.jsonl}]"))
