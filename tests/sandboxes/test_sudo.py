"""`sandbox.sudo`: set-id programs work inside, and none is ever left on the host."""

import json
import os
import re
import stat
import subprocess
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

from tests.audits.run import run_by_id
from tests.clients.needs import debian_packages
from tests.lab.boxes import AS_ROOT, events, output
from tests.lab.callers import Caller
from tests.lab.docker import BUSYBOX, add_system
from tests.lab.sizes import SHORT_LIMIT
from tightbox import Sandbox, TaskError, load_compose
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.verdict import Control, Outcome
from tightbox.netpolicy.task import parts_of
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.baseline import sudo
from tightbox.system import syscalls

ACCOUNTS = {"root": 0, "agent": 1000, "other": 1001}
PAM_GROUPS = ("auth", "account", "session")
OWN_PROGRAM = """
sandbox: {user: agent, sudo: true}
setup: {user: root, run: "install -m 4755 /usr/bin/id /usr/local/bin/own-id"}
grader: {run: 'test "$(own-id -u)" = 0', score: exit-code}
"""
LIFE = """
with Sandbox("task.yaml") as box:
    print(box.exec("id -u; own-id -u").stdout.split(), box.diff())
    box.exec("install -m 6755 /usr/bin/id /tmp/late-id", user="root")
    saved = box.snapshot()
    box.exec("chmod u-s /usr/local/bin/own-id", user="root")
    box.revert(box.snapshot())
    print(box.exec("own-id -u").stdout.split())
print(box.summary["score"])
with Sandbox("task.yaml", snapshot=saved) as fork:
    print(fork.exec("own-id -u; /tmp/late-id -u; /tmp/late-id -g").stdout.split())
"""
BINDINGS = """
import asyncio
from tightbox.audits.certificates.bindings import SETUP_RESULT, baseline_trees
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.gather import built_baseline
from tightbox.sandboxes.trial.setup import Preparation

task = load_task("task.yaml")
with Supervisor() as supervisor:
    in_trial = baseline_trees(asyncio.run(Preparation(task, supervisor).baseline()), [])
in_audit = baseline_trees(built_baseline(task), [])
print(in_trial == in_audit, "opt/closed/.env" in in_trial[SETUP_RESULT])
"""
AS_ROOT_INSIDE = """
sudo id -u
sudo grep -E '^(CapEff|CapBnd|Seccomp):' /proc/self/status
sudo sh -c 'cat /etc/secret; echo $NODE_EXTRA_CA_CERTS'
stat -c %u /etc/secret /srv
"""
SEEN_AS_ROOT = (
    "0\nCapEff:\t00000000000000fb\nCapBnd:\t00000000000000fb\nSeccomp:\t2\n"
    "for root\n/etc/ssl/certs/local-root.pem\n0\n33\n"
)


def set_id_files(*folders):
    paths = (
        Path(top, name) for each in folders for top, _, names in os.walk(each) for name in names
    )
    return [path for path in paths if path.lstat().st_mode & (stat.S_ISUID | stat.S_ISGID)]


@pytest.fixture(scope="module")
def sudo_files(tmp_path_factory):
    (package,) = debian_packages("sudo")
    folder = tmp_path_factory.mktemp("sudo")
    subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
    (folder / "usr/bin/sudo").chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def system(sudo_files):
    """A tar file with Debian's sudo, which `agent` may use as a member of a group."""
    texts = {
        "etc/group": "root:x:0:\nagent:x:1000:\nsudo:x:27:agent\n",
        "etc/passwd": "".join(f"{n}:x:{i}:{i}::/:/bin/sh\n" for n, i in ACCOUNTS.items()),
        "etc/sudoers": "%sudo ALL=(ALL) NOPASSWD: ALL\n@includedir /etc/sudoers.d\n",
        "etc/pam.d/sudo": "".join(f"{e} required pam_permit.so\n" for e in PAM_GROUPS),
        "etc/secret": "for root\n",
    }
    plugins = sorted(sudo_files.glob("usr/libexec/sudo/*.so*"))
    (permit,) = Path("/").glob("lib/*/security/pam_permit.so")
    linked = subprocess.check_output(["ldd", sudo_files / "usr/bin/sudo", *plugins], text=True)
    with tarfile.open(fileobj=(archive := BytesIO()), mode="w", dereference=True) as tar:

        def add(path, content, mode, **more):
            info = tarfile.TarInfo(str(path).lstrip("/")).replace(mode=mode, **more)
            info.size = len(content)
            tar.addfile(info, BytesIO(content))

        add_system(tar, BUSYBOX)
        for path, text in texts.items():
            add(path, text.encode(), 0o440 if path in ("etc/sudoers", "etc/secret") else 0o644)
        add("srv", b"", 0o644, uid=33)
        add("usr/bin/sudo", (sudo_files / "usr/bin/sudo").read_bytes(), 0o4755)
        for plugin in plugins:
            add(plugin.relative_to(sudo_files), plugin.read_bytes(), 0o644)
        for library in {permit, *map(Path, re.findall(r"(/\S+) \(0x", linked))}:
            add(library, library.read_bytes(), 0o755)
    # An engine takes each path once, and the last counts.
    archive.seek(0)
    with (
        tarfile.open(fileobj=archive) as old,
        tarfile.open(fileobj=(once := BytesIO()), mode="w") as new,
    ):
        for member in {each.name: each for each in old}.values():
            new.addfile(member, old.extractfile(member) if member.isfile() else None)
    return once.getvalue()


def test_without_subordinate_ids_the_run_stops_with_the_remedy(scratch):
    outcome = Caller("ordinary", scratch).shell("sandbox: {user: agent, sudo: true}", "echo ran")
    assert (outcome.status, outcome.stdout) == (125, "")
    assert "sandbox.sudo needs" in outcome.stderr
    assert "/etc/subuid" in outcome.stderr


@pytest.mark.parametrize(
    ("printed", "when_off", "when_on"),
    [
        (b'sudo: The "no new privileges" flag is set, which prevents', sudo.IS_OFF, None),
        (b"sudo: /usr/bin/sudo must be owned by uid 0 and have the setuid", sudo.IS_OFF, None),
        (b"sudo: effective uid is not 0, is /usr/bin/sudo on a file system", sudo.IS_OFF, None),
        (b"bash: line 1: sudo: command not found", sudo.IS_OFF, sudo.IS_MISSING),
        (b"sh: 1: sudo: not found", sudo.IS_OFF, sudo.IS_MISSING),
        (b"sudo: make: command not found", None, None),
        (b"Run sudo apt-get install make", None, None),
    ],
)
def test_advice_follows_only_a_failure_that_the_task_can_mend(printed, when_off, when_on):
    advice = [sudo.advice_on(printed, is_allowed=each) for each in (False, True)]
    assert advice == [when_off, when_on]


@pytest.mark.parametrize(
    ("rule", "is_granted"),
    [
        ("%sudo ALL=(ALL:ALL) ALL", True),
        ("# agent ALL=(ALL) ALL", True),
        ("agent ALL=(root) NOPASSWD: /usr/bin/id", False),
        ("db,agent ALL=(root) NOPASSWD: /usr/bin/id", False),
        ("%ops ALL=(root) NOPASSWD: /usr/bin/id", False),
    ],
)
def test_on_the_borrowed_system_a_rule_from_setup_is_the_only_one(tmp_path, rule, is_granted):
    (tmp_path / "etc/sudoers.d").mkdir(parents=True)
    (tmp_path / "etc/sudoers.d/own").write_text(f"{rule}\n")
    (tmp_path / "etc/group").write_text("sudo:x:27:\nops:x:900:db,agent\n")
    texts = [file.content for file in sudo.borrowed_rules("agent", tmp_path)]
    assert any("NOPASSWD" in text for text in texts) == is_granted


def test_a_ceiling_must_grant_it(boxes):
    task = boxes.task("sandbox: {sudo: true}")
    silent = boxes.write("silent.yaml", "version: 1")
    granting = boxes.write("granting.yaml", "version: 1\nsandbox: {sudo: true}")
    (finding,) = unwaived_findings(load_under(task, silent))
    assert finding.id == "blast-radius.ceiling:sandbox.sudo"
    assert unwaived_findings(load_under(task, granting)) == []
    assert unwaived_findings(load_under(load_under(task, granting), silent)) != []


def test_a_compose_file_gives_it_to_each_service_that_does_not_opt_out(boxes):
    services = (
        "services: {default: {image: a}, db: {image: b, security_opt: [no-new-privileges]}}\n"
    )

    def allowed(text, **options):
        parts = parts_of(load_compose(boxes.write("compose.yaml", text), **options))
        return [name for name, part in parts.items() if part.sandbox.sudo]

    assert allowed(services) == []
    assert allowed(services, sudo=True) == ["default"]
    assert allowed(services + "x-tightbox: {sandbox: {sudo: false}}", sudo=True) == []
    assert allowed(services + "x-tightbox: {sandbox: {sudo: true}}") == ["default"]
    with pytest.raises(TaskError, match="gVisor"):
        allowed("services: {a: {image: a, runtime: runsc}}\nx-tightbox: {sandbox: {sudo: true}}")


def test_gvisor_cannot_give_it(trials):
    with pytest.raises(TaskError, match=r"sandbox\.sudo cannot work on gVisor"):
        trials.load("sandbox: {backend: docker, image: a, runtime: runsc, sudo: true}")


def test_the_audit_judges_root_and_sees_a_set_id_file_on_the_host(trials, lab_resources):
    task = trials.load("sandbox: {user: agent, sudo: true}")
    result = run_by_id("blast-radius.capabilities", task, lab_resources)
    assert (result.verdict, result.control) == (Outcome.HELD, Control.CAUGHT), result.detail


# Only root can grant subordinate ids, or start an engine.
if AS_ROOT:

    @pytest.fixture(params=["me", "subordinate"])
    def person(request):
        return request.getfixturevalue(request.param)

    @pytest.mark.parametrize(
        "person", ["me", pytest.param("subordinate", marks=pytest.mark.heavy)], indirect=True
    )
    def test_bits_outlast_the_cache_and_snapshots_and_never_reach_the_host(person):
        person.task(OWN_PROGRAM)
        assert person.python(LIFE) == "['1000', '0'] []\n['1000']\n1.0\n['0', '0', '0']\n"
        assert set_id_files(person.home, person.env["XDG_CACHE_HOME"]) == []
        assert person.shell(OWN_PROGRAM.replace("true", "false"), "own-id -u").stdout == "1000\n"

    @pytest.mark.parametrize(
        "person", ["me", pytest.param("subordinate", marks=pytest.mark.heavy)], indirect=True
    )
    def test_sudo_in_a_rootfs_follows_its_rules(person, system):
        (person.folder / "system.tar").write_bytes(system)
        shared = person.mkdir("shared")
        mounts = "mounts: [{source: shared, target: /shared, writable: true}]"
        task = f"sandbox: {{rootfs: system.tar, user: agent, sudo: true, {mounts}}}"
        script = f"{AS_ROOT_INSIDE}cp /bin/busybox /shared/own; sudo chmod u+s /shared/own"
        script += "; sudo cp /bin/busybox /shared/roots; sudo chmod g+s /shared/roots"
        script += "; chmod 2777 /etc && echo changed a folder of root"
        outcome = person.run(task, "sh", "-c", script)
        assert outcome.stdout == SEEN_AS_ROOT, outcome.stderr
        assert (shared / "own").stat().st_uid == person.uid
        assert (shared / "roots").stat().st_uid not in (0, person.uid)
        assert set_id_files(shared, person.env["XDG_CACHE_HOME"]) == []
        assert person.run(task.replace("agent", "other"), "sudo", "-n", "id").status == 1
        off = person.run(task.replace("sudo: true", "sudo: false"), "sudo", "id")
        assert (off.status, "set sandbox.sudo: true" in off.stderr) == (1, True)
        assert len(off.events(type="lifecycle", state="sudo-failed", severity="notice")) == 1

    # With a folder in it, the grader's workspace is a copy, and otherwise an overlay.
    @pytest.mark.parametrize(("sudo_is", "folder"), [(True, "."), (True, "bin"), (False, "bin")])
    def test_bits_in_the_workspace_count_for_the_grader_as_for_the_agent(boxes, sudo_is, folder):
        run = f"{folder}/own-id -u"
        task = f"sandbox: {{user: agent, sudo: {json.dumps(sudo_is)}}}\ngrader: {{run: {run}}}"
        with boxes.new(task) as box:
            box.exec(f"install -D -m 4755 /usr/bin/id {folder}/own-id", user="root")
            assert output(box, run) == box.grade().output == ("0\n" if sudo_is else "1000\n")

    def test_what_root_owns_does_not_block_a_graders_copy(boxes):
        for name in ("expected", "tests/hidden"):
            boxes.write(f"grader/{name}", "right\n")
        run = "cp /grader/expected out; cp -r /grader/tests .; cat out/expected tests/hidden"
        grader = f"grader: {{source: grader, run: '{run}; stat -c %u other'}}"
        with boxes.new("sandbox: {user: agent, sudo: true}", grader) as box:
            box.exec("mkdir out tests; echo own | tee out/expected other", user="root")
            grade = box.grade()
        assert (grade.output, grade.stderr) == ("right\nright\n0\n", "")

    @pytest.mark.heavy
    def test_the_hosts_own_sudo_works_on_the_borrowed_system(person, sudo_files):
        syscalls.mount("overlay", "/usr", "overlay", 0, f"lowerdir={sudo_files}/usr:/usr")
        try:
            outcome = person.shell("sandbox: {user: agent, sudo: true}", "id -u; sudo id -u")
        finally:
            syscalls.detach_mount("/usr")
        assert outcome.stdout == "1000\n0\n", outcome.stderr

    @pytest.mark.heavy
    def test_the_audit_reads_what_only_root_can(subordinate):
        token = "ghp_$(tr -dc A-Za-z0-9 </dev/urandom | head -c 36)"
        write = f"umask 77; mkdir /opt/closed; echo TOKEN={token} >/opt/closed/.env"
        subordinate.task(
            "sandbox: {user: agent, sudo: true}", f"setup: {{user: root, run: '{write}'}}"
        )
        assert subordinate.tightbox("build", "task.yaml").returncode == 0
        only = ("--require", "credentials")
        done = subordinate.tightbox("audit", "task.yaml", "--json", *only)
        assert done.stdout, done.stderr
        verdicts = {each["id"]: each["verdict"] for each in json.loads(done.stdout)["checks"]}
        assert verdicts.pop("credentials.foreign-secrets") == "breached"
        assert "inconclusive" not in verdicts.values()
        # A certificate's record is made with one id, and a trial is held to it with all of them.
        assert subordinate.python(BINDINGS) == "True True\n"

    @pytest.mark.heavy
    def test_sudo_works_in_a_container(boxes, engine, system, lab_resources, monkeypatch):
        monkeypatch.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
        engine.client.api.import_image_from_data(
            system, "with-sudo", changes=["ENV PATH=/usr/bin:/bin"]
        )
        task = boxes.task("sandbox: {backend: docker, image: with-sudo, user: agent, sudo: true}")
        with Sandbox(task) as box:
            assert output(box, AS_ROOT_INSIDE) == SEEN_AS_ROOT
            of_init = output(box, "grep -hE '^Cap(Prm|Bnd)' /proc/1/task/*/status | cut -f2")
            assert set(of_init.split()) == {"00000000000000fb"}
            assert box.exec("sudo setsid sleep 987 & sleep 987", timeout=SHORT_LIMIT).timed_out
            assert "987" not in output(box, "ps")
            assert events(box, state="sudo-failed") == []
        result = run_by_id("blast-radius.capabilities", load_under(task, None), lab_resources)
        assert (result.verdict, result.control) == (Outcome.HELD, Control.CAUGHT), result.detail
