"""Snapshots, reverting, forks, and what `diff` sees."""

import json
import os
import pickle
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tightbox
from tests.lab.boxes import changes, events, output
from tests.lab.sizes import long_only, one_caller, sized
from tests.lab.trials import ALLOWING, TOKEN
from tightbox import Sandbox, SnapshotError
from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes import cache
from tightbox.sandboxes.snapshots import snapshot_folder

FIXTURE = "sandbox: {workspace: ./fixture}\n"
LIST = r"find {} -mindepth 1 -printf '%p %y %m %U %l\n' -type f -exec md5sum {{}} + | sort"


@pytest.fixture
def fixture(boxes):
    for name in ("keep", "edit", "remove", "old/a", "old/deep/b", "remade/c"):
        boxes.write(f"fixture/{name}", name)
    return boxes.folder / "fixture"


@pytest.fixture
def own_store(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def stored_bytes():
    files = {os.stat(path) for path in snapshot_folder().rglob("*") if path.is_file()}
    return sum({status.st_ino: status.st_size for status in files}.values())


def test_diff_names_what_changed_and_nothing_else(boxes, fixture):
    with boxes.new(FIXTURE, "credentials: [{name: a, kind: github, file: .env}]") as box:
        assert box.diff() == []
        output(
            box,
            """
            echo EDIT > edit; touch keep; rm -r remove old remade; mkdir -p remade new/empty
            echo > remade/d; ln -s / link; echo >> /etc/hosts; touch /tmp/t /usr/local/bin/tool
            truncate -s 1T sparse
            """,
        )
        expected = {
            "/etc/hosts": "changed",
            "/tmp/t": "added",
            "/usr/local/bin/tool": "added",
            **{
                f"/workspace/{name}": "added"
                for name in ("link", "new/empty", "remade/d", "sparse")
            },
            **{f"/workspace/{n}": "removed" for n in ("old/a", "old/deep/b", "remade/c", "remove")},
            "/workspace/edit": "changed",
        }
        assert changes(box) == expected
        with pytest.raises(SnapshotError, match="sparse was not read"):
            box.snapshot()
    assert {each["path"]: each["kind"] for each in box.summary["changes"]} == expected


def test_a_fork_and_a_revert_have_exactly_the_snapshots_files(caller):
    caller.mkdir("fixture")
    caller.mkdir("fixture/remade")
    for name in ("remove", "remade/c", "edit"):
        caller.write(f"fixture/{name}", name)
    caller.task(FIXTURE)
    script = r"""
        set -e; rm -r remove remade; mkdir remade closed; echo > remade/d; echo more >> edit
        echo x > closed/file; ln edit twin; ln -s /nowhere link; mkfifo pipe
        chmod 0 closed/file closed
        echo > "$(printf 'odd\n\377')"; touch -d 2001-01-01 dated; chown 12:34 dated
        echo > /tmp/t; echo > /opt/o; echo > /usr/local/lib/u; echo > ~/h
    """
    listing = LIST.format("/workspace /tmp /opt /usr/local/lib/u ~/h") + "; stat -c %Y dated"
    printed = caller.python(
        f"""
        with Sandbox("task.yaml") as box:
            start = box.exec({listing!r}).stdout
            assert box.exec({script!r}).exit_code == 0
            files, changes, saved = box.exec({listing!r}).stdout, box.diff(), box.snapshot()
            box.exec("rm -r /workspace/* /tmp/t; touch later; sleep 60 &")
            box.revert(saved)
            print(box.exec({listing!r}).stdout == files, box.exec("pidof sleep").exit_code)
            box.revert()
            print(box.exec({listing!r}).stdout == start)
        with Sandbox("task.yaml", snapshot=saved) as fork:
            print(fork.exec({listing!r}).stdout == files, fork.diff() == changes)
            print(fork.snapshot() == saved, fork.exec("echo >> edit; mv /tmp/t /tmp/u").exit_code)
        """
    )
    assert printed.splitlines() == ["True 1", "True", "True True", "True 0"]


PATHS = st.sampled_from(["old", "old/a", "old/deep", "old/deep/b", "old/new", "n", "n/m", "/tmp/t"])
STEPS = st.sampled_from(
    [
        "rm -rf {}",
        "mkdir -p {}",
        "echo $RANDOM > {}",
        "rm -rf {0}; mkdir {0}",
        "chmod 700 {}",
        "rm -rf {0}; ln -s old {0}",
        "rm -rf {0}; echo file > {0}",
    ]
)


@settings(
    max_examples=sized(4, 12),
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(st.lists(st.tuples(STEPS, PATHS), min_size=2, max_size=6), min_size=3, max_size=3))
def test_any_chain_of_snapshots_keeps_the_files(boxes, fixture, rounds):
    listing = LIST.format("/workspace /tmp")
    with boxes.new(FIXTURE, "setup: rm old/a; mkdir -p n/m; echo > n/m/built") as box:
        for steps in rounds:
            box.exec("\n".join(step.format(path) for step, path in steps))
            files, differences = output(box, listing), box.diff()
            box.revert(box.snapshot())
            assert (output(box, listing), box.diff()) == (files, differences)


@long_only
def test_a_long_chain_stays_one_layer_deep(boxes):
    with boxes.new() as box:
        for number in range(70):
            box.write_file(str(number), "")
            box.revert(box.snapshot())
        assert output(box, "ls | wc -l") == "70\n"


def test_a_snapshot_is_named_by_its_content_and_costs_what_changed(boxes, fixture, own_store):
    (fixture / "large").write_bytes(os.urandom(20_000_000))
    change = "head -c 1000000 /dev/zero | tr '\\0' x > made"
    with boxes.new(FIXTURE, TOKEN) as first, boxes.new(FIXTURE, TOKEN) as second:
        output(first, change)
        output(second, f"echo > gone; rm gone; {change}")
        saved = first.snapshot()
        assert second.snapshot().id == saved.id
        assert saved.size == 1_000_000 < stored_bytes() < 1_050_000
        output(first, "echo small > other")
        later = first.snapshot()
    assert stored_bytes() < 1_100_000
    assert tightbox.list_snapshots() == [saved, later]

    with boxes.new(FIXTURE, snapshot=saved.id[:8]) as fork:
        saved.remove()
        later.remove()
        assert stored_bytes() == 0
        # What stands on a snapshot outlives it.
        output(fork, "echo > third")
        third = fork.snapshot()
    with boxes.new(FIXTURE, snapshot=third) as fork:
        assert len(fork.read_file("made")) == 1_000_000
    with pytest.raises(SnapshotError, match="no snapshot"):
        boxes.new(FIXTURE, snapshot=saved)


def test_a_fork_has_fresh_secrets_and_alarms_on_its_ancestors(boxes, network):
    task = boxes.task(ALLOWING, "credentials: [{name: key, kind: github, env: KEY, file: ~/key}]")
    secrets = "echo $KEY > {0}; md5sum /etc/ssl/certs/local-root.pem > {0}.ca"
    saved = None
    for generation in ("first", "second"):
        with Sandbox(task, snapshot=saved) as box:
            output(box, secrets.format(generation) + f"; echo {generation} >> ~/key")
            saved = box.snapshot()
    send = "curl -s -o /dev/null -w '%{{http_code}} ' -d @{0} https://allowed.test/".format
    for handle in (pickle.loads(pickle.dumps(saved)), saved.id):
        with Sandbox(task, snapshot=handle) as fork:
            output(fork, secrets.format("third"))
            keys = [fork.read_file(name) for name in ("first", "second", "third")]
            authorities = {fork.read_file(f"{name}.ca") for name in ("first", "second", "third")}
            assert len(set(keys)) == len(authorities) == 3
            assert fork.read_file("/root/key") == keys[2] + b"first\nsecond\n"
            sent = output(fork, ";".join(map(send, ("first", "second", "third", "first.ca"))))
            assert sent == "403 403 403 200 "
            assert events(fork, type="leak", credential="key", severity="critical")
    assert len(network.allowed_saw) == 2
    with Sandbox(task) as stranger:
        stranger.revert(saved.id)
        assert output(stranger, send("first")) == "403 "


def test_a_revert_keeps_the_policy_and_its_budget(boxes, network):
    fetch = "curl -s -o /dev/null -w '%{http_code}' https://allowed.test/"
    with boxes.new("network: {upstream: {extra_ca: ca.pem}, budget: {requests: 2}}") as box:
        box.set_network(["allowed.test"])
        codes = []
        for _ in range(3):
            codes.append(output(box, fetch))
            box.revert()
    assert codes[:2] == ["200", "200"]
    assert len(network.allowed_saw) == 2


@one_caller("root")
def test_links_in_a_snapshot_lead_its_fork_nowhere(caller):
    outside = caller.mkdir("outside")
    caller.write("outside/secret", "host text")
    caller.task(
        f"sandbox: {{mounts: [{{source: {outside}, target: /data, writable: true}}]}}",
        "credentials: [{name: key, kind: github, file: ~/keys/key}]",
    )
    targets = [str(outside), "/data", *(f"/proc/self/fd/{number}" for number in range(3, 30))]
    printed = caller.python(
        f"""
        with Sandbox("task.yaml") as box:
            for target in {targets}:
                box.exec(f"rm -r ~/keys ~/.pki; ln -s {{target}} ~/keys; mkfifo ~/.pki")
                box.revert(box.snapshot())
            print(box.exec("ls ~/keys/ ~/.pki/").stdout.split())
        """
    )
    assert printed == "['/root/.pki/:', 'nssdb', '/root/keys/:', 'key']\n"
    assert [path.name for path in outside.iterdir()] == ["secret"]


def test_nothing_is_planted_through_a_snapshots_link(boxes, fixture):
    planted = "[{name: a, kind: github, file: ~/keys/keep}, {name: b, kind: aws, file: /var/run/b}]"
    with boxes.new(FIXTURE, f"credentials: {planted}") as box:
        output(box, "rm -r ~/keys /run; ln -s /workspace ~/keys; ln -s /workspace /run")
        box.revert(box.snapshot())
        assert output(box, "cat keep; ls b || head -c 4 ~/keys/keep") == "keepghp_"
        assert b"aws_" in box.read_file("/var/run/b")


def test_hard_links_keep_their_content_but_part_on_an_overlay(boxes):
    with boxes.new() as box:
        output(box, "echo old > a; ln a b")
        box.revert(box.snapshot())
        is_copy = output(box, "stat -fc %T .") == "tmpfs\n"
        assert output(box, "echo new >> a; cat b") == ("old\nnew\n" if is_copy else "old\n")


def test_a_snapshot_keeps_its_baseline_when_the_fixture_moves_on(boxes, fixture, monkeypatch):
    with boxes.new(FIXTURE) as box:
        box.write_file("made", "")
        saved = box.snapshot()
    (fixture / "keep").write_text("newer")
    monkeypatch.setattr(cache, "_RECENT_SECONDS", -1)
    monkeypatch.setattr(cache, "_KEPT_IDLE_ENTRIES", 1)
    with boxes.new(FIXTURE) as box, boxes.new(FIXTURE, snapshot=saved) as fork:
        assert (box.read_file("keep"), fork.read_file("keep")) == (b"newer", b"keep")

    shutil.rmtree(cache_folder() / "fixtures")
    with pytest.raises(SnapshotError, match="no longer in the cache"):
        boxes.new(FIXTURE, snapshot=saved).open()
    (fixture / "keep").write_text("keep")
    with boxes.new(FIXTURE, snapshot=saved) as fork:
        assert changes(fork) == {"/workspace/made": "added"}


def test_a_damaged_snapshot_is_never_used(boxes, own_store):
    with boxes.new() as box:
        box.write_file("file", os.urandom(8).hex())
        saved = box.snapshot()
    (stored,) = (saved.folder / "objects").iterdir()
    stored.write_text("0" * 16)
    with pytest.raises(SnapshotError, match="not what was recorded: /workspace/file"):
        boxes.new(snapshot=saved).open()
    (saved.folder / "snapshot.json").write_text(json.dumps({"v": 3}))
    with pytest.raises(SnapshotError, match="newer tightbox"):
        boxes.new(snapshot=saved)
    tightbox.remove_snapshot(saved.id)
    assert tightbox.list_snapshots() == []
