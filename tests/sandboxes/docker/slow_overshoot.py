"""How far fast writers get past the limit on disk, with an engine on a real disk. Run with -s."""

import pytest

from tests.lab.docker import BUSYBOX, running_engine
from tests.sandboxes.docker.test_docker import on_docker
from tightbox import Sandbox, load_compose
from tightbox.sandboxes.spec import MIB

LIMIT, MOST = 64, 2048
WRITERS = {
    "one dd": f"dd if=/dev/zero of=big bs=1M count={MOST}",
    "four dd": f"for n in 1 2 3 4; do dd if=/dev/zero of=$n bs=1M count={MOST // 4} & done; wait",
    "fallocate": f"for n in $(seq 32); do fallocate -l {LIMIT * MIB} $n || break; done",
    "small files": f"for n in $(seq {MOST * 4}); do head -c 262144 /dev/zero > $n || break; done",
}


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    with (
        running_engine(tmp_path_factory.mktemp("e")) as engine,
        pytest.MonkeyPatch.context() as env,
    ):
        env.setenv("DOCKER_HOST", engine.env["DOCKER_HOST"])
        yield engine


@pytest.mark.parametrize("runtime", ["runc", "runsc"])
def test_a_fast_writer_is_stopped(boxes, on_disk, runtime):
    task = on_docker(on_disk.image(BUSYBOX), runtime=runtime, limits={"disk": f"{LIMIT}MiB"})
    with boxes.new(task) as box:
        for name, script in WRITERS.items():
            excesses = []
            for _ in range(3):
                assert box.exec(script).limit == "disk"
                excesses.append(int(box.exec("du -sm .; rm *").stdout.split()[0]) - LIMIT)
            print(f"{runtime}, {name}: {sorted(excesses)} MiB over")
            assert max(excesses) < MOST / 2


def test_a_services_volumes_and_its_images_count(boxes, on_disk, monkeypatch):
    monkeypatch.setattr("tightbox.sandboxes.docker.holder_client.Watched", _with_small_limit)
    api = on_disk.client.api
    idle = api.create_container(on_disk.image(BUSYBOX))
    api.commit(idle, "with-volume", conf={"Volumes": {"/own": {}}})
    service = "{image: with-volume, volumes: ['data:/data']}"
    text = f"services: {{default: {service}, web: {service}}}\nvolumes: {{data: }}"
    with Sandbox(load_compose(boxes.write("compose.yaml", text))) as box:
        for folder in ("/own", "/data"):
            result = box.exec(f"{WRITERS['one dd']}", cwd=folder)
            assert (result.limit, result.exit_code != 0) == ("disk", True)
            box.exec("rm big", cwd=folder)


def _with_small_limit(*fields):
    """A Compose file has no key for it."""
    from tightbox.sandboxes.docker.disk_limit import Watched

    return Watched(*fields[:4], LIMIT * MIB, *fields[5:])
