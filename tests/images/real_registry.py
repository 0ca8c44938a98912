"""The command line pulls from Debian's docker-registry, and fails with one clear message."""

import json
import os
import signal
import subprocess
import threading

import pytest

from tests.lab import images
from tests.lab.callers import eventually
from tests.lab.registry import HOST, StandIn, running_registry, write_login
from tightbox.system import syscalls

MIB = 2**20


@pytest.fixture(params=["basic", "token"])
def registry(request, tmp_path, network):
    with running_registry(tmp_path / "registry", network, request.param) as running:
        yield running


@pytest.fixture
def cache(me):
    """An empty one, on a disk of its own."""
    syscalls.mount("tmpfs", str(disk := me.mkdir("cache")), "tmpfs", 0, "size=200m")
    me.env |= {"XDG_CACHE_HOME": str(disk), "SSL_CERT_FILE": str(me.folder / "ca.pem")}
    me.env["DOCKER_CONFIG"] = str(me.folder / "docker")
    yield disk / "tightbox"
    syscalls.detach_mount(str(disk))


def task(name):
    return f"sandbox: {{image: '{name}'}}"


def refusal(caller, cache, name):
    outcome = caller.run(task(name), "true")
    assert outcome.status == 125, outcome.stderr
    (line,) = outcome.stderr.splitlines()
    assert f"The image {name} cannot be used." in line
    assert not [*cache.glob("*/*.draft"), *cache.glob("*/*.unfinished"), *cache.glob("*/*.removed")]
    for blob in cache.glob("blobs/" + "?" * 64):
        assert images.digest(blob.read_bytes()).endswith(blob.name)
    return line


def test_a_pull_needs_the_login_and_the_true_content(me, cache, registry, tmp_path):
    layers = [images.busybox(), images.layer({"note": "pulled"})]
    packing = "zstd" if registry.login == "token" else "gzip"
    ours = images.add_manifest(layout := tmp_path / "layout", layers, packing)
    other = images.add_manifest(layout, [images.layer({"a": ""})], "gzip", architecture="s390x")
    platforms = ((other, "s390x"), (ours, images.ARCHITECTURE))
    listed = [each | {"platform": {"os": "linux", "architecture": its}} for each, its in platforms]
    source = images.add_tag(layout, index := images.add_index(layout, listed))
    name = registry.push(source, "team/app:1", "--all", "--preserve-digests")

    assert f"run docker login {registry.name}" in refusal(me, cache, name)
    write_login(me.folder / "docker", registry.name, wrong := os.urandom(8).hex())
    assert "refused the login from" in (line := refusal(me, cache, name))
    assert wrong not in line
    write_login(me.folder / "docker", registry.name, registry.password)
    assert "not found in the registry" in refusal(me, cache, f"{registry.name}/team/app:2")

    manifest = json.loads(images.blob_file(layout, ours["digest"]).read_text())
    blob = registry.blob_file(digest := manifest["layers"][1]["digest"])
    blob.write_bytes((true := blob.read_bytes())[::-1])
    assert f"should have the digest {digest}" in refusal(me, cache, name)
    blob.write_bytes(true)

    outcome = me.run(task(name), "cat", "/note")
    assert outcome.stdout == "pulled", outcome.stderr
    summary = json.loads((outcome.folder / "trial.json").read_text())
    source = {"name": name, "index": index["digest"], "id": manifest["config"]["digest"]}
    assert (summary["image"], summary["image_source"]) == (ours["digest"], source)


def test_dockers_own_format_is_pulled(me, cache, network, tmp_path):
    with running_registry(tmp_path / "registry", network) as registry:
        name = registry.push(images.write_layout(tmp_path / "a"), "app", "--format", "v2s2")
        write_login(me.folder / "docker", registry.name, registry.password)
        assert me.run(task(name), "true").status == 0
    # A tag that is cached needs no registry.
    assert me.run(task(name), "true").status == 0


@pytest.mark.parametrize("kind", ["docker-archive", "oci-archive"])
def test_skopeos_archives_are_read(me, cache, kind):
    twice = images.layer({"note": "saved"})
    source = images.write_layout(me.folder / "a", [images.busybox(), twice, twice])
    name = f"{kind}:{me.folder}/a.tar:example.test/app:1"
    command = ["skopeo", "--insecure-policy", "--tmpdir", me.folder, "copy", "-q", source, name]
    subprocess.run(command, env=me.env, check=True)
    assert me.run(task(name), "cat", "/note").stdout == "saved"


@pytest.mark.parametrize("stage", ["before", "download", "listing", "unpacking"])
def test_a_full_disk_gives_one_message(me, cache, network, tmp_path, stage):
    registry, name = StandIn(network.https, tmp_path), f"{HOST}/app"
    # Its list of names and its files each take far more room than it does.
    many = {f"{'a' * 200}/{number}": "x" * 3000 for number in range(2500)}
    long = {f"{'b' * 200}/" * 15 + str(number): "" for number in range(400)}
    layer = images.layer(long if stage == "listing" else many)
    images.write_layout(tmp_path, [layer, images.busybox()], compression="gzip")
    filler = cache.with_name("filler")

    def leave(size):
        status = os.statvfs(cache.parent)
        with filler.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, status.f_bavail * status.f_frsize - size)

    def fill_meanwhile(handler, seen):
        with once:
            if len(registry.server.seen) > 2 and not filler.exists():
                leave({"download": MIB // 4, "listing": 3 * MIB // 2, "unpacking": 9 * MIB}[stage])

    once = threading.Lock()
    if stage == "before":
        leave(2 * MIB)
    registry.before = fill_meanwhile
    line = refusal(me, cache, name)
    assert "No space left on device" in line
    assert "tightbox prune --cache" in line
    registry.before = lambda *_: False
    filler.unlink()
    assert me.run(task(name), "true").status == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_pull_goes_on_and_is_shared(me, cache, network, tmp_path, stop):
    registry, ended = StandIn(network.https, tmp_path), threading.Event()
    images.write_layout(tmp_path, [data := images.busybox()])

    def stall(handler, seen):
        if is_layer := seen.path.endswith(images.digest(data)):
            head = f"HTTP/1.1 200 OK\r\nContent-Length: {len(data)}\r\n\r\n"
            handler.wfile.write(head.encode() + data[:MIB])
            ended.wait(60)
        return is_layer

    registry.before = stall
    with me.start(task(f"{HOST}/app"), "true") as first:
        assert eventually(
            lambda: [e for e in cache.glob("*/*.draft") if e.stat().st_size == MIB], 60
        )
        first.send_signal(stop)
        assert "Traceback" not in first.communicate(timeout=20)[1]
    ended.set()
    registry.before = lambda *_: False
    command = ("run", me.folder / "task.yaml", "--", "true")
    for each in [me.spawn(*command) for _ in range(3)]:
        errors = each.communicate()[1]
        assert each.returncode == 0, errors
    ranges = [each.headers.get("range") for each in registry.asked_for(images.digest(data))]
    assert ranges == [None, f"bytes={MIB}-"]
    assert not list(cache.glob("*/*.draft"))
