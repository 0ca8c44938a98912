"""Dockerfiles and Compose files with one service, which need no engine."""

import asyncio
from unittest.mock import Mock

import pytest

from tests.lab.boxes import output
from tests.lab.images import PATH, busybox, write_layout
from tightbox import AsyncSandbox, Sandbox, SandboxError, TaskError, load_compose


@pytest.fixture(autouse=True)
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}.no-engine/socket")


def base(boxes, **settings):
    return write_layout(boxes.folder / "base", [busybox()], Env=[PATH], **settings)


def built(path, cancelled=None, **config):
    from tightbox.inspect import TightboxConfig
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.layout import built_task

    return built_task(settings_of(TightboxConfig(task=path, **config)), cancelled)


def composed(boxes, keys, more=""):
    return load_compose(boxes.write("compose.yaml", f"services: {{default: {{{keys}}}}}\n{more}"))


def test_a_dockerfile_gives_its_folder_and_user_and_is_built_once(boxes):
    from tightbox.inspect.provider import TightboxEnvironment

    steps = "COPY --chown=agent . /app\nWORKDIR /app\nUSER agent"
    task = built(boxes.write("image/Dockerfile", f"FROM {base(boxes)}\n{steps}"))
    boxes.write("image/later.log", "")

    async def look():
        async with AsyncSandbox(task) as box:
            environment = TightboxEnvironment(box, trial=Mock())
            await environment.write_file("given", "")
            return await environment.exec(["sh", "-c", "whoami; pwd; ls"])

    assert task.sandbox.backend == "native"
    assert asyncio.run(look()).stdout.split() == ["agent", "/app", "Dockerfile", "given"]


def test_a_dockerfile_with_no_workdir_works_at_the_top(boxes):
    from tightbox.inspect.config import Settings
    from tightbox.inspect.layout import own_folder
    from tightbox.inspect.provider import TightboxEnvironment

    task = built(path := boxes.write("image/Dockerfile", f"FROM {base(boxes)}\nCOPY . ."))

    async def look():
        async with AsyncSandbox(task) as box:
            environment = TightboxEnvironment(box, Mock(), own_folder(Settings(path), task))
            await environment.write_file("given", await environment.read_file("Dockerfile"))
            results = [await environment.exec(["pwd"], cwd=each) for each in (None, "tmp")]
            return [each.stdout for each in results], await box.read_file("/given")

    assert asyncio.run(look()) == (["/\n", "/tmp\n"], path.read_bytes())
    path.write_text(f"FROM {base(boxes)}\nWORKDIR /app")
    assert own_folder(Settings(path), built(path)) == ""


def test_a_build_is_open_unless_it_is_offline_or_has_rules(boxes):
    from tightbox.inspect import TightboxConfig
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.layout import task_of
    from tightbox.sandboxes.dockerfile.rules import build_setup

    def reach(task):
        rules = build_setup(task)
        return rules.open, [str(each.host) for each in rules.allow]

    path, rules = boxes.write("Dockerfile", "FROM scratch"), {"allow": ["allowed.test"]}
    assert reach(task_of(settings_of(str(path)))) == reach(composed(boxes, "build: ."))
    assert reach(composed(boxes, "build: .")) == (True, [])
    ruled = f"x-tightbox: {{setup: {rules}}}"
    assert reach(composed(boxes, "build: .", ruled)) == (False, ["allowed.test"])
    config = TightboxConfig(task=path, setup=rules)
    assert reach(task_of(settings_of(config))) == (False, ["allowed.test"])
    for more in ("", ruled):
        assert reach(composed(boxes, "build: {context: ., network: none}", more)) == (False, [])
    with pytest.raises(TaskError, match="default or none"):
        composed(boxes, "build: {context: ., network: host}")
    with pytest.raises(TaskError, match="no service has one"):
        composed(boxes, "image: a.test/b", ruled)


def test_a_ceiling_that_lists_images_admits_the_builds_that_it_allows(boxes, monkeypatch):
    path = boxes.write("image/Dockerfile", "FROM scratch\nCOPY Dockerfile /")

    def read(demands):
        ceiling = boxes.write("ceiling.yaml", f"version: 1\nsandbox: {{{demands}}}")
        monkeypatch.setenv("TIGHTBOX_POLICY", str(ceiling))
        with Sandbox(built(path)) as box:
            return box.read_file("/Dockerfile")

    assert read("image: [other], build: true") == path.read_bytes()
    with pytest.raises(SandboxError, match=r"sandbox\.build is refused"):
        read("image: [other]")


def test_a_dockerfiles_rules_are_held_to_the_ceiling_before_it_is_built(boxes, monkeypatch):
    path = boxes.write("image/Dockerfile", "FROM scratch\nCOPY Dockerfile /")
    ceiling = boxes.write("ceiling.yaml", "version: 1\nsandbox: {build: true}")
    monkeypatch.setenv("TIGHTBOX_POLICY", str(ceiling))
    with pytest.raises(SandboxError, match=r"(?s)goes beyond.*allows allowed\.test"):
        built(path, setup={"allow": ["allowed.test"]})


def test_an_image_with_the_callers_env_file_is_refused(boxes, monkeypatch):
    monkeypatch.setenv("LAB_API_KEY", key := "Zx81Kq04Lm72Rt95Vb36Nc48")
    boxes.write("image/.env", f"LAB_API_KEY={key}")
    path = boxes.write("image/Dockerfile", "FROM scratch\nCOPY . /app")
    with pytest.raises(SandboxError, match=r"/app/\.env in the image .* your LAB_API_KEY") as error:
        built(path)
    assert key not in str(error.value)
    boxes.write("image/.dockerignore", ".env")
    assert built(path).sandbox.image


@pytest.mark.parametrize(
    ("keys", "backend"),
    [
        ("init: true, volumes: ['.:/a:ro', /data], cpus: 1", "native"),
        ("runtime: runc", "docker"),
        ("runtime: runsc", "docker"),
        ("tmpfs: /run", "docker"),
        ("volumes: ['.:/a:ro', /a/inner]", "docker"),
        ("}, web: {image: a.test/c", "docker"),
    ],
)
def test_a_compose_file_gets_the_backend_that_it_needs(boxes, keys, backend):
    assert composed(boxes, f"image: a.test/b, {keys}").sandbox.backend == backend


def test_a_single_service_means_natively_what_it_means_on_docker(boxes):
    boxes.write("site/index.html", "page\n")
    image = base(boxes, Entrypoint=["sh", "-c"], Cmd=["exit 9"], WorkingDir="/tmp")
    keys = f"""image: '{image}', command: ['sleep 0.2; httpd -f -p 8000 -h /site'], user: agent,
        working_dir: /work, environment: {{COLOUR: blue}}, hostname: shop,
        healthcheck: {{test: 'wget -qO- localhost:8000'}}, extra_hosts: ['db.test=192.0.2.1'],
        volumes: ['./site:/site:ro', /var/data]"""
    script = "wget -qO- shop:8000; whoami; pwd; echo $COLOUR; ls -d /var/data; grep db.t /etc/hosts"
    expected = ["page", "agent", "/work", "blue", "/var/data", "192.0.2.1", "db.test"]
    task = composed(boxes, keys)
    with Sandbox(task) as box:
        assert output(box, script).split() == expected
        box.revert(box.snapshot())
        assert output(box, script).split() == expected
    assert (box.summary["backend"], box.summary["complete"]) == ("native", True)
    with pytest.raises(SandboxError, match="default exited with status 9"):
        Sandbox(composed(boxes, f"image: '{image}', healthcheck: {{test: 'false'}}")).open()


def test_a_local_image_is_never_pulled(boxes):
    with pytest.raises(SandboxError, match="is to be a local one"):
        Sandbox(composed(boxes, "image: a.test/b, x-local: true")).open()
