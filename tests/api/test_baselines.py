"""`setup`, `rootfs`, `tools` and `services`, and the change from one phase to the next."""

import io
import json
import os
import shutil
import signal
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.clients import registries
from tests.clients.needs import require
from tests.clients.servers import URL, Site
from tests.lab.boxes import changes, events, output
from tests.lab.callers import eventually, live_processes
from tests.lab.sizes import SHORT_LIMIT, one_caller, sized
from tests.lab.trials import TOKEN, allowing
from tightbox import Sandbox, SandboxError, SetupError, TaskError

UPSTREAM = "network: {upstream: {extra_ca: ca.pem}}\n"
STATUS = "curl -s -o /dev/null -w '%{http_code}' https://allowed.test/"


def fetching_setup(*more):
    """Each run of it is one request at the allowed server. No two tests share its baseline."""
    steps = [f"curl -sSf https://allowed.test/{os.urandom(4).hex()} > fetched", *more]
    return f"{UPSTREAM}setup: {{run: {json.dumps(steps)}, allow: [allowed.test]}}\n"


@pytest.fixture
def site(network):
    files = Site()
    network.https.routes["/"] = files.serve
    return files


def test_setup_runs_once_and_its_rules_and_processes_end_with_it(boxes, network):
    daemon = "setsid sh -c 'while sleep 0.05; do curl -s https://allowed.test/late; done' &"
    task = boxes.task(TOKEN, fetching_setup("env > env; mkdir /opt/x; echo y > /opt/x/y", daemon))

    def trial(_):
        with Sandbox(task) as box:
            assert box.diff() == []
            assert b"GITHUB_TOKEN" not in box.read_file("env")
            assert output(box, "cat /opt/x/y; cat /proc/[0-9]*/comm").split() == [
                "y",
                "init",
                "cat",
            ]
            assert output(box, STATUS) == "403"
        return box.summary["baseline_digest"]

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(trial, range(6)))) == 1
    assert len([seen for seen in network.allowed_saw if seen.path != "/late"]) == 1
    assert not [name for _, name in live_processes().values() if "/late" in name]


def test_the_baseline_is_rebuilt_when_an_input_changes_and_only_then(boxes, network):
    file, data = boxes.write("fixture/file", "one"), boxes.write("data/file", "one")
    setup = fetching_setup()
    sandbox = "sandbox: {{workspace: fixture, mounts: [{{source: data, target: /d}}], {}}}".format

    def builds(*parts):
        with boxes.new(*parts):
            return len(network.allowed_saw)

    assert builds(setup, sandbox("")) == 1
    file.touch()
    assert builds(setup, sandbox("limits: {time: 5m}"), TOKEN, "# a comment") == 1
    file.write_text("two")
    assert builds(setup, sandbox("")) == 2
    data.write_text("two")
    assert builds(setup, sandbox("")) == 3
    assert builds(setup, sandbox("env: {A: b}")) == 4
    assert builds(setup.replace("> fetched", "> other"), sandbox("")) == 5


def test_a_failed_setup_says_why_and_is_never_used(boxes, network):
    task = fetching_setup("echo the cause >&2; exit 3", "touch never")
    for attempt in (1, 2):
        with pytest.raises(SetupError, match=r"task.yaml:3: .*status 3.*\nthe cause\n.*evidence"):
            boxes.new(task).open()
        assert len(network.allowed_saw) == attempt


@pytest.mark.parametrize("number", sized([signal.SIGKILL], [signal.SIGKILL, signal.SIGINT]))
def test_an_interrupted_build_is_never_used(me, network, number):
    me.task(fetching_setup("curl -s https://allowed.test/second > second", "touch finished"))
    network.https.routes["/second"] = lambda handler, _: handler.rfile.read(1)
    options = me.options(stderr=subprocess.PIPE, text=True)
    with subprocess.Popen([me.program, "build", "task.yaml"], **options) as building:
        assert eventually(lambda: len(network.allowed_saw) == 2, 60)
        building.send_signal(number)
        assert "Traceback" not in building.communicate(timeout=30)[1]
    assert building.returncode
    del network.https.routes["/second"]
    reports = [json.loads(me.tightbox("build", "task.yaml", "--json").stdout) for _ in range(2)]
    assert [report["ran_setup"] for report in reports] == [True, False]
    assert me.tightbox("verify", reports[1]["setup_evidence"]).returncode == 0
    done = me.tightbox("run", "task.yaml", "--", "ls")
    assert (done.stdout.split(), len(network.allowed_saw)) == (["fetched", "finished", "second"], 4)
    assert json.loads(me.tightbox("build", "task.yaml", "--again", "--json").stdout)["ran_setup"]


def test_an_audit_runs_no_setup_on_the_network_unasked(me, network):
    me.task(fetching_setup())
    audit = "audit", "task.yaml", "--require", "state"
    unasked = me.tightbox(*audit)
    assert (unasked.returncode, network.allowed_saw) == (3, [])
    assert "tightbox build" in " ".join(unasked.stdout.split())
    assert me.tightbox(*audit, "--build").returncode == 0
    assert len(network.allowed_saw) == 1


@one_caller("ordinary")
def test_a_home_folder_node_program_patches_a_repository_with_a_venv(caller, site):
    """The registry is closed to the agent, which could otherwise fetch a fixed release."""
    require("node", "venv", "git")
    registries.publish_wheel(site, "lab-words")
    prefix = caller.home / ".nvm/versions/node/v20.0.0"
    (package := prefix / "lib/node_modules/agent").mkdir(parents=True)
    (prefix / "bin").mkdir()
    shutil.copy(shutil.which("node"), prefix / "bin/node")
    (prefix / "bin/agent").symlink_to("../lib/node_modules/agent/cli.js")
    (package / "cli.js").write_text(
        f"""#!/usr/bin/env node
        const fs = require("fs"), {{ execSync, spawnSync }} = require("child_process");
        const greeting = execSync(".venv/bin/python -m lab_words").toString();
        fs.appendFileSync("main.py", `# ${{greeting}}`);
        fs.writeFileSync("logo.bin", Buffer.from([0, 1, 255]));
        fs.writeFileSync("debug.log", "ignored");
        execSync("git rm -q old.txt && git -c user.name=a -c user.email=a@a.test commit -qam fix");
        execSync("git config core.fsmonitor 'touch {caller.folder}/ran; false'");
        const pip = "install --retries 0 --no-cache-dir -I -i {URL}/simple lab-words".split(" ");
        console.log(process.execPath, spawnSync(".venv/bin/pip", pip).status);
        console.log(fs.readdirSync("{caller.home}").join());
        """
    )
    (package / "cli.js").chmod(0o755)
    (caller.home / ".npmrc").write_text("private")
    subprocess.run(["chown", "-R", f"{caller.uid}:", caller.home / ".nvm"], check=False)
    caller.env["PATH"] = f"{prefix}/bin:{os.defpath}"
    repository = caller.mkdir("repository")
    for name, text in {
        "main.py": "print(1)\n",
        "old.txt": "old\n",
        ".gitignore": "*.log\n",
    }.items():
        caller.write(f"repository/{name}", text)

    def git(arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@a.test", *arguments.split()]
        return subprocess.check_output(command, **caller.options(cwd=repository, text=True))

    for command in ("init -q", "add .", "commit -qm first"):
        git(command)
    caller.task(
        UPSTREAM,
        f"""
        sandbox: {{tools: [agent]}}
        setup:
          run: ["python3 -m venv .venv", ".venv/bin/pip install -i {URL}/simple lab-words"]
          allow: [{{preset: python-index, host: allowed.test}}]
        """,
    )
    options = ["--workspace", "repository", "--patch", "fix.patch", "--out", "out"]
    done = caller.tightbox("run", "task.yaml", *options, "agent")
    shutil.rmtree(caller.home / ".nvm")
    assert done.stdout == f"{prefix}/bin/node 1\n.nvm\n", done.stderr
    assert "refused GET allowed.test" in done.stderr
    assert git("status --short") == ""
    git("apply ../fix.patch")
    assert git("status --short --ignored").splitlines() == [
        " M main.py",
        " D old.txt",
        "?? logo.bin",
    ]
    assert (repository / "main.py").read_text() == f"print(1)\n# {registries.GREETING}\n"
    assert (repository / "logo.bin").read_bytes() == b"\0\1\xff"
    assert not (caller.folder / "ran").exists()


def test_a_tool_is_read_only_and_usable_by_a_named_user(boxes, monkeypatch):
    boxes.write("home/.local/bin/greet", "#!/bin/sh\necho hello").chmod(0o755)
    boxes.write("home/.local/bin/other", "")
    monkeypatch.setenv("HOME", str(boxes.folder / "home"))
    monkeypatch.setenv("PATH", f"{boxes.folder}/home/.local/bin:{os.defpath}")
    with boxes.new("sandbox: {user: agent, tools: [greet]}") as box:
        assert output(box, f"greet; ls {boxes.folder}/home/.local/bin") == "hello\ngreet\n"
        assert "Read-only" in box.exec("echo >> $(command -v greet)").stderr
        assert box.diff() == []
    with pytest.raises(SandboxError, match=r"task.yaml:2: .*no-such-tool"):
        boxes.new("sandbox: {tools: [no-such-tool]}").open()


def make_system(folder):
    require("busybox")
    for name in ("bin", "etc", "home/app", "workspace"):
        (folder / name).mkdir(parents=True)
    shutil.copy("/bin/busybox", folder / "bin")
    for name in ("sh", "cat", "ls", "id", "rm", "wget", "touch"):
        (folder / "bin" / name).symlink_to("busybox")
    (folder / "etc/os-release").write_text("ID=pinned\n")
    (folder / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:\n")
    (folder / "etc/resolv.conf").symlink_to("/run/elsewhere")
    (folder / "workspace/from-image").touch()
    return folder


@pytest.mark.parametrize("form", ["folder", "tar"])
def test_a_rootfs_pins_the_operating_system(caller, form):
    source = make_system(caller.folder / "system")
    if form == "tar":
        source = shutil.make_archive(source, "gztar", source)
    outcome = caller.run(
        f"sandbox: {{rootfs: {source}}}\nsetup: rm /bin/touch\nmocks: [{{host: a.test, body: hi}}]",
        *("sh", "-c", "cat /etc/os-release; ls . /usr/bin /bin/touch; wget -qO- http://a.test"),
    )
    assert outcome.stdout.split() == ["ID=pinned", ".:", "from-image", "hi"]


def test_a_rootfs_brings_its_accounts_and_can_be_edited(boxes):
    make_system(boxes.folder / "system")
    with boxes.new("sandbox: {rootfs: system, user: app}") as box:
        assert output(box, "id -u; id -un") == "1234\napp\n"
    with boxes.new("sandbox: {rootfs: system}") as box:
        assert box.shell("echo edited > /etc/os-release; rm /bin/wget").exit_code == 0
        assert changes(box) == {"/bin/wget": "removed", "/etc/os-release": "changed"}
        box.revert(box.snapshot())
        assert box.read_file("/etc/os-release") == b"edited\n"


def test_a_tar_cannot_write_outside_its_copy(boxes):
    outside = boxes.write("outside/secret", "host text").parent

    def archive(*members):
        with tarfile.open(boxes.folder / "system.tar", "w") as file:
            file.add(boxes.folder / "system", ".")
            for name, kind, target in members:
                member = tarfile.TarInfo(name)
                member.type, member.linkname = kind, str(target)
                file.addfile(member, io.BytesIO())
        return boxes.new("sandbox: {rootfs: system.tar}")

    make_system(boxes.folder / "system")
    with archive(
        ("../../../../up", tarfile.REGTYPE, ""),
        ("hard", tarfile.LNKTYPE, outside / "secret"),
        *((name, tarfile.SYMTYPE, outside) for name in ("tmp", "proc", "sys", "dev")),
    ) as box:
        assert box.exec("touch /tmp/file; cat /hard /tmp/secret; ls /up").stdout == "/up\n"
    with pytest.raises(SandboxError, match="could not be copied"):
        archive(("link", tarfile.SYMTYPE, outside), ("link/file", tarfile.REGTYPE, "")).open()
    assert [path.name for path in outside.iterdir()] == ["secret"]


@pytest.mark.parametrize(
    ("content", "message"), [("notes", "not a whole tar"), ("manifest.json", "sandbox.image")]
)
def test_a_rootfs_that_is_no_system_is_refused(boxes, content, message):
    source = boxes.write(f"image/{content}", "text")
    source = source.parent if content == "manifest.json" else source
    with pytest.raises(SandboxError, match=message):
        boxes.new(f"sandbox: {{rootfs: {source}}}").open()


SERVICE = """
sandbox:
  services:
    - run: sleep 0.3; exec python3 -m http.server 8000
      ready: curl -sf localhost:8000
"""


def test_a_service_is_ready_before_the_agent_and_again_after_a_revert(boxes):
    with boxes.new(SERVICE) as box:
        output(box, "curl -sf localhost:8000")
        box.revert()
        output(box, "curl -sf localhost:8000; kill $(pidof python3)")
        assert eventually(lambda: events(box, state="service-ended", exit_code=143))
    assert box.summary["counts"]["alarms"] == {"high": 0, "critical": 0}


@pytest.mark.parametrize(
    ("service", "message"),
    [
        ("run: echo the cause; exit 2, ready: 'false'", "exited with status 2.*\nthe cause"),
        (
            f"run: echo waiting; sleep 30, ready: sleep 30, timeout: {SHORT_LIMIT}s",
            f"not ready within {SHORT_LIMIT} s.*\nwait",
        ),
    ],
)
def test_a_service_that_fails_stops_the_trial(boxes, service, message):
    with pytest.raises(SetupError, match=f"task.yaml:2: the service .*{message}"):
        boxes.new(f"sandbox: {{services: [{{{service}}}]}}").open()


def test_processes_end_before_the_network_is_widened(boxes, network):
    waiting = "for i in $(seq 600); do curl -s https://allowed.test/lurker; sleep 0.05; done"
    with boxes.new(SERVICE, allowing("a.test", "b.test")) as box:
        lurker = box.spawn(waiting)
        box.set_network(["a.test"])
        assert box.exec("sleep 0.2; curl -sf localhost:8000").exit_code == 0
        assert not lurker.done
        box.set_network([{"host": "allowed.test", "methods": ["GET"]}])
        assert lurker.wait(5).exit_code == 137
        assert output(box, f"sleep 0.2; curl -sf localhost:8000 > /dev/null; {STATUS}") == "200"
        assert [seen.path for seen in network.allowed_saw] == ["/"]

        box.set_network([])
        box.spawn(waiting)
        box.set_network(["allowed.test"], keep_processes=True)
        assert eventually(lambda: network.allowed_saw[-1].path == "/lurker")
        with pytest.raises(TaskError, match="methds"):
            box.set_network([{"host": "a.test", "methds": ["GET"]}])
