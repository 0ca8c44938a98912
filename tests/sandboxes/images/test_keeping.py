"""Images in the cache: pruning, damage, the logins, and the way to a Ray node."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.lab import images
from tests.lab.boxes import AS_ROOT, output
from tests.lab.callers import Caller
from tests.lab.registry import write_login
from tightbox.batches.plan import Requirements
from tightbox.batches.ray.upload import Packer, received
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.cache import SERIES, cached
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images import store
from tightbox.sandboxes.images.sources import get_image
from tightbox.sandboxes.prune import prune_cache

TASK = "sandbox: {image: 'oci:image'}"
DAY = 24 * 3600


def with_own_cache(caller: Caller):
    cache = Path(tempfile.mkdtemp(dir=caller.env["XDG_CACHE_HOME"]))
    os.chown(cache, caller.uid, -1)
    caller.env["XDG_CACHE_HOME"] = str(cache)
    closed = images.layer({"srv": images.folder(uid=5, mode=0o700), "srv/a": os.urandom(10**6)})
    images.write_layout(caller.folder / "image", [images.busybox(), closed])
    return cache / "tightbox"


def pruned(caller, *options):
    done = caller.tightbox("prune", "--cache", "--json", *options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def prunes_only_what_is_idle(caller):
    cache = with_own_cache(caller)
    with caller.start(TASK, "sh", "-c", "echo up; read line; wc -c < /srv/a") as running:
        assert running.stdout.readline() == "up\n", running.stderr.read()
        result = pruned(caller)
        assert not {"blobs", "layers", "image-systems"} & result["removed"].keys()
        assert result["left"]["layers"] > len(images.busybox()) * 0.9 + 10**6
        assert running.communicate("\n")[0] == "1000000\n"
    assert pruned(caller)["left"] == {}
    assert not [each for each in cache.glob("*/*") if each.is_dir() or each.stat().st_size > 999]


if AS_ROOT:

    def test_prune_removes_files_of_subordinate_ids_but_none_that_a_trial_uses(subordinate):
        prunes_only_what_is_idle(subordinate)

else:

    def test_prune_removes_nothing_that_a_trial_uses(me):
        prunes_only_what_is_idle(me)


@pytest.fixture
def stock(tmp_path, monkeypatch):
    """Puts a blob that no process has leased into a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def add(days, suffix=""):
        (path := store.folder() / f"{os.urandom(32).hex()}{suffix}").write_bytes(b"x" * 8192)
        os.utime(path, (time.time() - days * DAY,) * 2)
        return path

    return add


def test_the_bounds_take_the_oldest_first(stock):
    blobs = [stock(days) for days in (9, 5, 3, 1)]
    assert prune_cache(None, None, dry_run=True).removed == {"blobs": 4 * 8192}
    prune_cache(7 * DAY, None, dry_run=False)
    assert [each.exists() for each in blobs] == [False, True, True, True]
    assert prune_cache(None, 2 * 8192, dry_run=False).left == {"blobs": 2 * 8192}
    assert [each.exists() for each in blobs] == [False, False, True, True]


def test_a_blob_stays_for_a_process_or_a_snapshot_that_needs_it(stock, tmp_path):
    leased, pinned, idle = (stock(40) for _ in range(3))
    store.has_blob(f"sha256:{leased.name}")
    manifest = json.dumps({"config": {"digest": f"sha256:{pinned.name}"}, "layers": []})
    entry = cached(
        store.IMAGE_SYSTEMS, "a", lambda at: (at / store.MANIFEST_COPY).write_text(manifest)
    )
    (snapshot := tmp_path / "snapshot").mkdir()
    entry.pin(snapshot)
    entry.release()
    prune_cache(None, None, dry_run=False)
    assert [each.exists() for each in (leased, pinned, idle)] == [True, True, False]
    snapshot.rmdir()
    prune_cache(None, None, dry_run=False)
    assert not pinned.exists()


def test_a_new_image_clears_away_what_has_long_been_unused(stock, tmp_path):
    files = [stock(31), stock(2, store.DRAFT), stock(29), stock(0.5, store.DRAFT)]
    get_image(images.write_layout(tmp_path / "image", []))
    assert [each.exists() for each in files] == [False, False, True, True]


@pytest.mark.parametrize(("free", "kept"), [(50, "abcdeuvwx"), (5, "uvwx")])
def test_a_suite_keeps_its_setups_while_the_disk_has_room(stock, monkeypatch, free, kept):
    def build(key, task, days):
        entry = cached("setups", key, lambda at: (at / SERIES).write_text(task))
        entry.release()
        os.utime(f"{entry.path}.lock", (time.time() - days * DAY,) * 2)
        return entry.path.parent

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=100, free=free))
    build("z", "forgotten", 31)
    for key in "abcde":
        build(key, key, 20)
    for days, key in zip(range(6, 0, -1), "stuvwx", strict=True):
        folder = build(key, "often edited", days)
    assert "".join(sorted(each.name for each in folder.glob("?"))) == kept


def test_a_damaged_blob_is_fetched_again_in_the_same_run(boxes):
    layers = [images.layer({name: os.urandom(8).hex()}) for name in "ab"]
    name = images.write_layout(boxes.folder / "image", [images.busybox(), *layers])
    for each in get_image(name).layers[1:]:
        store.blob_path(each.digest).write_bytes(images.layer({"c": ""}))
    with boxes.new(TASK) as box:
        assert output(box, "ls /a /b") == "/a\n/b\n"


def test_a_damaged_record_of_a_name_is_made_again(stock, tmp_path):
    image = get_image(name := images.write_layout(tmp_path / "image", []))
    (record,) = tmp_path.glob("tightbox/image-names/*")
    record.write_text(record.read_text().replace("sha256:", "sha256;", 1))
    assert get_image(name) == image


def test_no_sandbox_sees_the_logins(boxes, monkeypatch):
    images.write_layout(boxes.folder / "image")
    boxes.write("work/docker/note", "")
    monkeypatch.setenv("DOCKER_CONFIG", str(write_login(boxes.folder / "work/docker", "a", "b")))
    with boxes.new("sandbox: {image: 'oci:image', workspace: work}") as box:
        assert output(box, "ls docker") == "note\n"
    task = "sandbox: {image: 'oci:image', mounts: [{source: work, target: /mnt}]}"
    with pytest.raises(SandboxError, match="would show the registry logins"), boxes.new(task):
        pass


@pytest.mark.parametrize("write", [images.write_layout, images.write_archive])
def test_a_local_image_travels_to_a_node(boxes, write):
    name = write(boxes.folder / "image", [data := images.layer({"a": os.urandom(8)})])
    task = load_task(boxes.task(f"sandbox: {{image: '{name}'}}"))
    bundle = Packer(Requirements(), bytes).pack(task, None)
    (boxes.folder / "image").rename(boxes.folder / "gone")
    with received(bundle, bytes) as (moved, _):
        assert get_image(moved.sandbox.image).layers[0].diff_id == images.digest(data)
