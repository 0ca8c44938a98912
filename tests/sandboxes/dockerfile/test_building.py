"""Real builds on a small image. tests/images/real_dockerfiles.py compares more with buildah."""

import asyncio
import hashlib
import json
import os
import zipfile
from pathlib import Path

import pytest

from tests.lab.builds import OPEN, files_of
from tests.lab.callers import Caller, eventually
from tests.lab.images import write_layout
from tightbox import SandboxError
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.evidence.log import read_events
from tightbox.evidence.verify import verify_trial
from tightbox.netpolicy.task import Recipe
from tightbox.sandboxes.dockerfile.build import built_image, forget_steps
from tightbox.sandboxes.dockerfile.parse import BuildError
from tightbox.sandboxes.dockerfile.rules import build_setup
from tightbox.sandboxes.dockerfile.scrub import Scrubber
from tightbox.sandboxes.errors import NotBuilt
from tightbox.sandboxes.images.store import blob_path

RANDOM = "head -c 9 /dev/urandom | base64"


@pytest.fixture(scope="module")
def image_name(scratch):
    return write_layout(scratch / "base-of-builds")


@pytest.fixture
def base(image_name):
    """No two tests share a step."""
    return f"FROM {image_name}\nARG TEST={os.urandom(8).hex()}\n"


def added(builds, base, image):
    before = files_of(builds.build(base))
    return {path: each for path, each in files_of(image).items() if before.get(path) != each}


def test_a_run_is_policed_and_a_failure_names_its_line_host_and_evidence(builds, base, network):
    steps = "RUN wget -qO /got http://allowed.test/a\nRUN echo last words; wget http://evil.test/"
    with pytest.raises(BuildError) as failed:
        builds.build(base + steps, OPEN)
    text = str(failed.value)
    assert text.startswith(f"{builds.context}/Dockerfile:4: ")
    assert "last words" in text
    assert "The proxy refused evil.test." in text
    assert [each.path for each in network.allowed_saw] == ["/a"]
    assert (network.forbidden_saw, network.looked_up) == ([], {"allowed.test"})
    evidence = Path(text.rpartition(" ")[2])
    assert verify_trial(evidence).problems == ()
    denied = [each for each in read_events(evidence) if each.get("verdict") == "denied"]
    assert {each["host"] for each in denied} == {"evil.test"}


def test_only_a_build_of_dockers_formats_is_open_by_default(builds, base, network):
    text = base + "RUN wget -qO /got http://allowed.test/a"
    with pytest.raises(BuildError, match=r"only what setup\.allow lists"):
        builds.build(text)
    for offline, recipe in (
        (text, Recipe(is_offline=True)),
        (text.replace("RUN", "RUN --network=none"), Recipe()),
    ):
        with pytest.raises(BuildError, match=r"refused allowed\.test"):
            builds.build(offline, OPEN, recipe=recipe)
    assert network.allowed_saw == []
    assert builds.read(builds.build(text, recipe=Recipe()), "/got").startswith("hello")


def test_an_open_build_reaches_an_address_on_any_port(builds, base, network):
    network.serve(ALLOWED, 8080)
    image = builds.build(base + f"RUN wget -qO /got http://{ALLOWED}:8080/a", "setup: {open: true}")
    assert builds.read(image, "/got").startswith("hello")


def test_a_url_is_fetched_through_the_proxy_with_no_program(builds, network):
    digest = hashlib.sha256(body := b"hello from allowed.test/f.txt\n").hexdigest()
    text = "FROM scratch\nADD --checksum=sha256:{} https://{}/f.txt /in/"
    image = builds.build(text.format(digest, "allowed.test"), OPEN)
    assert builds.read(image, "/in/f.txt") == body.decode()
    assert files_of(image).keys() == {"/in", "/in/f.txt"}
    with pytest.raises(BuildError, match=f"(?s)Dockerfile:2: .*checksum is sha256:{digest}"):
        builds.build(text.format("0" * 64, "allowed.test"), OPEN)
    with pytest.raises(BuildError, match=r"refused evil\.test"):
        builds.build(text.format(digest, "evil.test"), OPEN)
    assert network.forbidden_saw == []


def test_nothing_of_the_trial_stays(builds, base):
    steps = """RUN cp $NODE_EXTRA_CA_CERTS /alone && echo at $SSL_CERT_FILE > /named \\
        && env | grep -v -e ^PWD -e ^SHLVL -e ^TEST | sort > /env && echo 1.2.3.4 a >> /etc/hosts"""
    task = OPEN + "credentials: [{name: t, kind: github, env: TOKEN}]"
    image = builds.build(base + steps, task)
    assert added(builds, base, image).keys() == {"/alone", "/named", "/env"}
    assert builds.read(image, "/alone") == ""
    assert builds.read(image, "/named") == "at /etc/ssl/certs/ca-certificates.crt\n"
    assert [each.partition("=")[0] for each in builds.read(image, "/env").split()] == [
        "HOME",
        "PATH",
    ]
    with pytest.raises(BuildError, match="'/der' holds the CA"):
        builds.build(base + "RUN grep -v ^- $NODE_EXTRA_CA_CERTS | base64 -d > /der", OPEN)
    with pytest.raises(BuildError, match="'/packed' holds the CA"):
        builds.build(base + "RUN gzip < $SSL_CERT_FILE > /packed", OPEN)


def test_a_zip_file_is_searched_for_the_authority(tmp_path, lab_authority):
    pem = os.fsdecode(lab_authority.certificate_pem)
    for text in ("another", pem):
        with zipfile.ZipFile(path := tmp_path / "a.whl", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("first", "1" * 10_000)
            archive.writestr("cacert.pem", text)
        with path.open("rb") as file:
            found = Scrubber(pem, []).holds_packed_authority(file.fileno(), path.stat().st_size)
        assert found == (text == pem)


def test_a_step_runs_again_only_if_what_it_stands_on_changed(builds, base):
    text = f"{base}RUN {RANDOM} > /first\nCOPY a /a\nRUN {RANDOM} > /second"
    (file := builds.context / "a").write_text("1")
    with pytest.raises(NotBuilt, match="Dockerfile:3 has still to run"):
        built_image(builds.task(text), [])

    def steps_run():
        builds.steps.clear()
        builds.build(text)
        return len(builds.steps)

    assert steps_run() == 2
    os.utime(file, (5, 5))
    (builds.context / "other").touch()
    assert steps_run() == 0
    file.write_text("2")
    assert steps_run() == 1
    blob_path(built_image(builds.task(text), []).layers[-1].digest).unlink()
    assert steps_run() == 1
    forget_steps(builds.task(text))
    assert steps_run() == 2


def test_eight_builds_run_a_step_once_even_in_a_folder_that_changes(builds, base):
    task = builds.task(f"{base}RUN {RANDOM} > /a")

    async def eight():
        return await asyncio.gather(*(builds.image(task) for _ in range(8)))

    assert len({each.digest for each in asyncio.run(eight())}) == len(builds.steps) == 1

    class Log(list):
        def append(self, step):
            super().append(step)
            (builds.context / "log").write_text(str(self))

    builds.steps = Log()
    builds.build(f"{base}COPY . /app\nRUN true")
    assert len(builds.steps) == 1


def test_a_cancelled_step_leaves_nothing_cached(builds, base, network):
    task = builds.task(f"{base}RUN wget -qO /got http://allowed.test/ && sleep 100", OPEN)

    async def cancel():
        work = asyncio.ensure_future(builds.image(task))
        assert await asyncio.to_thread(eventually, lambda: network.allowed_saw)
        work.cancel()
        await asyncio.wait([work])

    asyncio.run(cancel())
    with pytest.raises(NotBuilt):
        built_image(task, [])


def test_a_cache_mount_is_its_tasks_alone(builds, base):
    text = base + "ARG N={}\nRUN --mount=type=cache,target=/c/d touch /c/d/$N && ls /c/d > /seen"
    builds.build(text.format(1))
    image = builds.build(text.format(2))
    assert builds.read(image, "/seen") == "1\n2\n"
    assert added(builds, base, image).keys() == {"/seen"}
    assert builds.read(builds.build(text.format(2), name="other.yaml"), "/seen") == "2\n"


def test_a_context_gives_neither_the_hosts_files_nor_hidden_ones(builds):
    (builds.folder / "outside").write_text("the host's")
    (builds.context / "tests").mkdir()
    (builds.context / "tests/answer").write_text("42")
    links = {"up": "../outside", "top": builds.folder, "to-tests": "tests"}
    for name, destination in links.items():
        (builds.context / name).symlink_to(destination)
    (builds.context / "Dockerfile.dockerignore").write_text("Dockerfile*")
    hidden = [builds.context / "tests"]
    files = files_of(built_image(builds.task("FROM scratch\nCOPY . /"), hidden))
    assert {path: each[0][0] for path, each in files.items()} == {f"/{e}": "l" for e in links}
    assert "/answer" in files_of(builds.build("FROM scratch\nCOPY to-tests /"))
    for source in ("up", "../outside", "top/outside", "tests", "to-tests/answer", "Dockerfile"):
        with pytest.raises(BuildError, match=f"Dockerfile:3: {source} is "):
            built_image(builds.task(f"FROM scratch\nRUN never\nCOPY {source} /"), hidden)


def test_a_ceiling_bounds_the_bases_and_the_rules(builds):
    def task(text, grants):
        (ceiling := builds.folder / "ceiling.yaml").write_text(f"version: 1\n{grants}")
        return builds.task(text, recipe=Recipe(), ceiling=ceiling)

    with pytest.raises(SandboxError, match=r"sandbox\.build is refused"):
        built_image(task("FROM scratch", ""), [])
    listed = "sandbox: {build: true, image: [images.example.com/*]}"
    with pytest.raises(BuildError, match=r"Dockerfile:2: The image other\.test/a is not among"):
        built_image(task("FROM scratch\nCOPY --from=other.test/a f f", listed), [])
    setup = build_setup(task("", "setup: {allow: [allowed.test], limits: {time: 1m}}"))
    assert ([str(e.host) for e in setup.allow], setup.open) == (["allowed.test"], False)
    assert setup.time_limit == 60
    setup = build_setup(task("", "setup: {open: true, deny: [evil.test]}"))
    assert ([str(e.host) for e in setup.deny], setup.open) == (["evil.test"], True)


OWNERS = """USER agent
RUN id -u > /home/agent/id
USER root
RUN touch /home/agent/id && su agent -c 'touch /tmp/own' && chown agent /etc/group
"""


def _check_the_command(person, base):
    person.write("Dockerfile", f"{base}{OWNERS}RUN echo printed\nWORKDIR /app\nCOPY Dockerfile .")
    task = person.task(text := "sandbox: {build: .}\nsetup: {allow: [allowed.test]}")
    done = person.tightbox("build", task, "--json")
    assert "Dockerfile:7: RUN echo printed\nprinted\n" in done.stderr
    report = json.loads(done.stdout)
    assert (report["build_steps_run"], report["ran_setup"]) == (3, False)
    cached = json.loads(person.tightbox("build", task, "--json").stdout)
    assert (cached["build_steps_run"], cached["build_evidence"]) == (0, report["build_evidence"])
    assert [each["step"][-2:] for each in cached["build_evidence"]] == [":4", ":6", ":7"]
    assert person.tightbox("verify", cached["build_evidence"][0]["folder"]).returncode == 0
    outcome = person.run(text, "sh", "-c", "ls; cat /home/agent/id; stat -c %u /tmp/own")
    assert "RUN" not in outcome.stderr
    return outcome.stdout.split()


def test_the_command_builds_as_any_caller(caller, base):
    assert _check_the_command(caller, base) == ["Dockerfile", "1000", "0" if caller.uid else "1000"]


@pytest.mark.heavy
def test_subordinate_ids_give_true_owners(subordinate, base):
    assert _check_the_command(subordinate, base) == ["Dockerfile", "1000", "1000"]
    again = subordinate.tightbox("build", "task.yaml", "--again", "--pull", "--json")
    assert json.loads(again.stdout)["build_steps_run"] == 3


def test_a_sole_user_keeps_lower_owners(scratch, base):
    person = Caller("ordinary", scratch)
    person.write("Dockerfile", base + OWNERS)
    person.task("sandbox: {build: .}")
    printed = person.python("""
        import asyncio, pathlib
        from tightbox.netpolicy.taskfile.load import load_task
        from tightbox.sandboxes.dockerfile.build import built_image
        from tightbox.sandboxes.dockerfile.context import ImageFiles
        from tightbox.sandboxes.supervisor import Supervisor
        from tightbox.sandboxes.trial.setup import Preparation

        task = load_task(pathlib.Path("task.yaml"))
        with Supervisor() as supervisor:
            work = Preparation(task, supervisor).building(lambda: built_image(task, []))
            files = ImageFiles(asyncio.run(work).layers)
        print(*(files.item(each).user for each in ("/home/agent", "/home/agent/id", "/home")))
    """)
    assert printed == "1000 1000 0\n"
