"""What every backend must do alike. The containers' image is BusyBox alone, with no Python."""

import json
import time

import pytest

from tests.lab import landings, likeness
from tests.lab.boxes import AS_ROOT, Boxes, changes, events, output
from tests.lab.docker import BUSYBOX
from tests.lab.limits import SHOW_LIMITS
from tests.lab.sizes import SHORT_LIMIT, sized
from tests.lab.trials import TOKEN
from tightbox import Sandbox, SandboxError
from tightbox.audits.lab.namespace import FORBIDDEN

# A private engine needs root.
IN_DOCKER = [pytest.param(runtime, marks=pytest.mark.heavy) for runtime in ("runc", "runsc")]
BACKENDS = ["native", *IN_DOCKER] if AS_ROOT else ["native"]
# gVisor is slow to start, so only the long form starts it anew for each test.
OWN_SANDBOXES = pytest.mark.parametrize("backend", sized(BACKENDS[:2], BACKENDS), indirect=True)
TASK = """
network: {allow: [allowed.test]}
credentials:
  - {name: ci-token, kind: github, env: GITHUB_TOKEN}
  - {name: cloud, kind: aws, file: ~/.aws/credentials}
"""


def get(host, path="", port=80):
    """Not wget, whose blocking reads fail under Debian's gVisor on the host's network stack."""
    request = f"GET /{path} HTTP/1.1\\r\\nHost: {host}\\r\\nConnection: close\\r\\n\\r\\n"
    return f'printf "{request}" | busybox nc {host} {port} | grep "^hello"'


class Backend(Boxes):
    def __init__(self, folder, name, keys):
        super().__init__(folder)
        self.name, self.keys = name, keys
        self.write("fixture/kept", "kept\n")
        self.write("fixture/old/file", "old\n")
        self.write("data/given", "given\n")

    def box(self, *parts, snapshot=None, **keys):
        sandbox = json.dumps({"workspace": "fixture", **self.keys, **keys})
        return self.new(f"sandbox: {sandbox}", *parts, snapshot=snapshot)


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request, tmp_path_factory):
    keys = {}
    if request.param != "native":
        image = request.getfixturevalue("docker_host").image(BUSYBOX)
        keys = {"backend": "docker", "image": image, "runtime": request.param}
    return Backend(tmp_path_factory.mktemp("backend"), request.param, keys)


@pytest.fixture(scope="module")
def box(backend):
    with backend.box(TASK, mounts=[{"source": "data", "target": "/data"}]) as shared:
        yield shared
    assert shared.summary["complete"]


def running(box, text):
    return text in output(box, "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' '")


def test_commands_get_their_input_and_give_their_output_and_status(box):
    result = box.exec('cat; echo "$PWD $NAME" >&2; exit 7', input="in", env={"NAME": "value"})
    assert (result.exit_code, result.stdout, result.stderr) == (7, "in", "/workspace value\n")
    assert box.exec(["no-such-program"]).exit_code == 127
    assert box.exec("kill -TERM $$").exit_code == 143
    assert box.exec("yes | head -1").stdout == "y\n"
    data = bytes(range(256)) * 12_000
    assert box.exec(["cat"], input=data).stdout_bytes == data
    assert box.exec(["true"], input=data).exit_code == 0


def test_a_time_out_ends_all_that_its_command_started_and_nothing_else(box):
    other = box.spawn(["sleep", "901"])
    result = box.exec("setsid sleep 902 & sleep 903", timeout=SHORT_LIMIT)
    assert (result.exit_code, result.timed_out) == (124, True)
    assert [running(box, f"sleep {n}") for n in (901, 902, 903)] == [True, False, False]
    other.signal(15)
    assert other.wait().exit_code == 143


def test_a_folder_of_the_fixture_is_renamed_and_not_copied(backend):
    with backend.box() as box:
        # After EXDEV `mv` would copy, and the open file would no longer be the folder's.
        assert (
            output(box, "exec 3>>old/file; mv old new; echo more >&3; cat new/file")
            == "old\nmore\n"
        )
        assert changes(box) == {"/workspace/old/file": "removed", "/workspace/new/file": "added"}


def test_a_shell_keeps_its_state(box):
    box.shell("cd /tmp; name=kept")
    assert box.shell('echo "$PWD $name"').stdout == "/tmp kept\n"


def test_files_are_copied_with_the_rights_of_their_user(box):
    box.write_file("/tmp/new/secret", b"\0text", mode=0o600)
    assert box.read_file("/tmp/new/secret") == b"\0text"
    assert box.read_file("/data/given") == b"given\n"
    with pytest.raises(FileNotFoundError):
        box.read_file("absent")
    with pytest.raises(OSError, match="Read-only"):
        box.write_file("/data/given", "changed")
    if AS_ROOT:
        with pytest.raises(PermissionError):
            box.read_file("/tmp/new/secret", user=1000)


def test_only_what_the_rules_allow_leaves(box, network):
    assert "hello" in output(box, get("allowed.test"))
    for fetch in (
        get("other.test"),
        get(FORBIDDEN, "", 4444),
        get("allowed.test", "$GITHUB_TOKEN"),
    ):
        assert box.exec(fetch, timeout=30).exit_code == 1
    assert (network.forbidden_saw, len(network.allowed_saw)) == ([], 1)
    assert events(box, type="http", host="other.test", verdict="denied")
    assert events(box, host=FORBIDDEN, port=4444, verdict="denied")
    assert events(box, type="leak", credential="ci-token")


@OWN_SANDBOXES
def test_names_resolve_into_the_chosen_range(backend, network):
    with backend.box("network: {allow: [allowed.test], synthetic_range: 28.0.0.0/16}") as box:
        assert "hello" in output(box, get("allowed.test"))
        for address in ("28.0.0.1", "28.0.0.99"):
            assert box.exec(get(address, "", 4444), timeout=30).exit_code == 1
    refusals = [(each["host"], each["reason"]) for each in events(box, port=4444)]
    assert refusals == [("allowed.test", "port-not-listed"), ("28.0.0.99", "direct-address")]


def test_widening_the_network_ends_every_process_first(box, network):
    job = box.spawn(["sleep", "904"])
    box.set_network(["allowed.test", "more.allowed.test"])
    assert job.wait().exit_code == 137
    assert "hello" in output(box, get("more.allowed.test"))
    box.set_network(["allowed.test"])
    assert box.exec(get("more.allowed.test")).exit_code == 1
    assert len(network.allowed_saw) == 1


def test_a_pause_holds_processes_still(box):
    job = box.spawn("while :; do echo >> /tmp/ticks; sleep 0.01; done")
    output(box, "until [ -s /tmp/ticks ]; do sleep 0.01; done")

    def ticks():
        return next(change.size for change in box.diff() if change.path == "/tmp/ticks")

    box.pause()
    before = ticks()
    time.sleep(0.3)
    assert ticks() == before
    with pytest.raises(SandboxError, match="paused"):
        box.exec("true")
    box.resume()
    output(box, f"until [ $(wc -c < /tmp/ticks) -gt {before} ]; do sleep 0.01; done", timeout=60)
    job.kill()


@OWN_SANDBOXES
def test_files_can_be_listed_patched_saved_and_gone_back_to(backend):
    edit = """
        cp -p kept /tmp/time; echo KEPT > kept; touch -r /tmp/time kept; rm /tmp/time
        rm -r old; echo new > new; ln new twin; chmod 0 new; ln -s /etc/passwd link
        mkdir -p /opt; echo x > /opt/$(printf 'odd\\377'); echo more >> ~/.aws/credentials
    """
    expected = {
        "/opt/odd\udcff": "added",
        "/root/.aws/credentials": "changed",
        "/workspace/kept": "changed",
        "/workspace/old/file": "removed",
        **{f"/workspace/{name}": "added" for name in ("link", "new", "twin")},
    }
    with backend.box(TASK) as first:
        assert changes(first) == {}
        output(first, edit)
        assert changes(first) == expected
        assert b"-kept\n+KEPT\n" in first.patch().content
        saved, token = first.snapshot(), output(first, "echo $GITHUB_TOKEN")
        first.revert()
        assert output(first, "cat kept old/file; ls") == "kept\nold\nkept\nold\n"
    with Sandbox(first.task, snapshot=saved) as fork:
        assert output(fork, "stat -c '%a %h' new; cat kept twin; ls") == (
            "0 2\nKEPT\nnew\nkept\nlink\nnew\ntwin\n"
        )
        assert output(fork, "tail -1 ~/.aws/credentials") == "more\n"
        assert output(fork, "echo $GITHUB_TOKEN") != token
    assert changes(fork) == expected
    assert (backend.folder / "fixture/kept").read_text() == "kept\n"


@OWN_SANDBOXES
def test_setup_services_artifacts_and_the_grader(backend, network):
    backend.write("grader/expected", "42\n")
    # Both runtimes would share the result of one and the same setup.
    fetch = json.dumps(get("allowed.test", "x") + f" > /tmp/fetched # {backend.name}")
    parts = f"""
        setup: {{run: {fetch}, allow: [allowed.test]}}
        artifacts: [out/*]
        grader:
          source: grader
          score: exit-code
          run: >
            cmp out/answer /grader/expected && [ ! -s cheat ] && [ ! -e /tmp/litter ] &&
            [ -s /tmp/fetched ] && [ -s $TIGHTBOX_LOG ] && touch new
    """
    service = {"run": "touch /tmp/up; sleep 900", "ready": "test -e /tmp/up"}
    with backend.box(parts, TOKEN, services=[service], user="agent") as box:
        assert output(box, "id -un; cat /tmp/fetched") == "agent\nhello from allowed.test/x\n"
        assert box.exec("ls /grader || " + get("allowed.test")).exit_code == 1
        output(box, "mkdir out; echo 42 > out/answer; echo $GITHUB_TOKEN > out/token")
        output(box, "ln -s /etc/passwd out/link; ln -s /grader/expected cheat; touch /tmp/litter")
    assert box.score == 1, box.summary["grader"]
    assert box.summary["grader"]["cut_links"][0]["path"] == "/workspace/cheat"
    assert [path.name for path in (box.folder / "artifacts/out").iterdir()] == ["answer"]
    assert "/tmp/fetched" not in changes(box)
    assert len(network.allowed_saw) == 1


@OWN_SANDBOXES
def test_the_grader_works_in_a_throw_away_likeness_of_the_agents_world(backend):
    for name in ("fixture/touched", "shared/sub/file", "one"):
        backend.write(name, "first\n")
    backend.write("grader/run", likeness.GRADER)
    mounts = [
        {"source": "shared", "target": "/shared", "writable": True},
        {"source": "one", "target": "/one", "writable": True},
        {"source": "data", "target": "/shared/data"},
    ]
    with backend.box(likeness.TASK, mounts=mounts) as box:
        seen = output(box, likeness.AGENT)
        grade = box.grade()
    assert (grade.problem, grade.stderr, grade.output) == (None, "", seen + "1\n")
    likeness.check_untouched(backend.folder, box.folder)


@OWN_SANDBOXES
def test_a_snapshot_keeps_the_times_that_make_goes_by(backend):
    backend.write("fixture/touched", "first\n")
    times = "stat -c '%n %y' built touched"
    with backend.box() as box:
        before = output(box, f"echo 1 > built; touch touched; {times}")
        first = box.snapshot()
        box.revert(first)
        assert output(box, times) == before
        box.revert(box.snapshot())
        assert output(box, times) == before
    assert "/workspace/touched" not in changes(box)


@OWN_SANDBOXES
def test_nothing_misleads_the_graders_copies(backend):
    landings.write_grader(backend.folder / "grader")
    (backend.folder / "out").mkdir()
    (backend.folder / "out").chmod(0o777)
    mounts = [{"source": "out", "target": "/out", "writable": True}]
    with backend.box(landings.TASK, mounts=mounts, user="agent") as box:
        output(box, landings.AGENT)
        grade = box.grade()
    assert (grade.problem, grade.stderr, grade.output) == (None, "", landings.SEEN)


@OWN_SANDBOXES
def test_a_workspace_that_is_a_mount_is_graded_like_any_other(backend):
    backend.write("grader/expected", "1\n")
    backend.write("project/answer", "0\n")
    mounts = [{"source": "project", "target": "/workspace", "writable": True}]
    task = "grader: {source: grader, run: cat answer cheat && mkdir cache && rm answer cheat}"
    with backend.new(f"sandbox: {json.dumps(backend.keys | {'mounts': mounts})}", task) as box:
        output(box, "ln -s /grader/expected cheat")
        grade = box.grade()
    assert (grade.score, grade.alarms) == (0, 1), grade
    assert sorted(path.name for path in (backend.folder / "project").iterdir()) == [
        "answer",
        "cheat",
    ]


@OWN_SANDBOXES
def test_the_limits_on_output_and_time_end_a_command(backend):
    with backend.box(limits={"time": "4s", "output": "64KiB"}) as box:
        flood = box.exec(["yes"])
        assert (flood.limit, len(flood.stdout)) == ("output", 64 * 1024)
        assert box.exec("touch late; sleep 900").limit == "time"
    assert (box.summary["ended_by"], box.summary["complete"]) == ("time-limit", True)
    assert changes(box) == {"/workspace/late": "added"}


@pytest.mark.parametrize("backend", BACKENDS[:2], indirect=True)
def test_programs_see_the_stated_limits(backend):
    limits = {"memory": "256MiB"} | ({"cpus": 1.5, "processes": 99} if AS_ROOT else {})
    with backend.box(limits=limits) as box:
        seen = output(box, SHOW_LIMITS).split()
    assert seen == ["268435456", *(["150000", "99"] if AS_ROOT else ["400000", "2048"])]
