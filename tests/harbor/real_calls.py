"""Commands and copies, as an agent of Harbor's asks for them."""

import asyncio
import io
import json
import os
import stat

import pytest
from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths
from harbor.trial import trial

from tests.lab.trials import TOKEN, Outcome
from tightbox.harbor import TightboxEnvironment
from tightbox.harbor.downloads import Download, excluding
from tightbox.harbor.errors import PermissionDeniedError, RuntimeRequestError
from tightbox.harbor.sandbox import MAX_KEPT_OUTPUT
from tightbox.harbor.scrubbing import spare
from tightbox.sandboxes.init.tree_copy import FOLDER, Entry


@pytest.fixture
def using(tmp_path, small_image):
    """Runs an async function on a started environment."""

    def run(work, **options):
        environment = TightboxEnvironment(
            tmp_path / "environment",
            "calls",
            "calls__env",
            TrialPaths(tmp_path / "trial"),
            EnvironmentConfig(docker_image=small_image, env={"A": "task", "B": "task"}),
            network_policy=NetworkPolicy(network_mode="no-network"),
            **options,
        )

        async def started():
            await environment.start(force_build=False)
            try:
                await work(environment)
            finally:
                await environment.stop(delete=True)

        asyncio.run(started())
        return Outcome(None, "", "", tmp_path / "trial/tightbox")

    return run


def test_commands(using):
    async def work(environment):
        async def printed(command, **options):
            return (await environment.exec(command, **options)).stdout.strip()

        assert (
            await printed("echo $PWD $A $B $(whoami)", env={"B": "call"}) == "/app task call root"
        )
        assert await printed("pwd", cwd="/tmp") == "/tmp"
        with environment.with_default_user("agent"):
            assert await printed("echo $(id -u) $HOME") == "1000 /home/agent"
            assert await printed("id -u", user=0) == "0"
        assert await printed("cd /; mv /app /old && mkdir /app && echo replaced") == "replaced"
        failed = await environment.exec("echo oh >&2; exit 3")
        assert (failed.return_code, failed.stderr) == (3, "oh\n")
        with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
            await environment.exec("sleep 60", timeout_sec=1)
        large = await environment.exec(f"head -c {MAX_KEPT_OUTPUT + 9} /dev/zero; echo end")
        assert (large.return_code, len(large.stdout)) == (0, MAX_KEPT_OUTPUT)
        assert large.stdout.endswith("end\n")

        async def show(text, _):
            shown.append(text)
            with environment.scoped_output_callback(None):
                await environment.upload_file(__file__, "/seen")

        shown = []
        with environment.scoped_output_callback(show):
            await environment.exec("echo a; until [ -e /seen ]; do sleep 0.05; done; echo b")
        assert "".join(shown) == "a\nb\n"

    using(work)


def test_a_host_that_harbor_adds_late_is_judged_too(using):
    async def work(environment):
        def allow(host):
            late = NetworkPolicy(network_mode="allowlist", allowed_hosts=[host])
            return environment.set_network_policy(late)

        # It would be a finding, but for the preset. Nothing is sent.
        await allow("api.anthropic.com")
        # So would this, if it could be published to.
        await allow("example.pkg.dev")
        with pytest.raises(RuntimeRequestError, match="wider than /24"):
            await allow("192.0.2.0/23")
        with pytest.raises(PermissionDeniedError, match=r"egress\.open-hosts"):
            await allow("github.com")

    using(work)


def test_a_folder_goes_in_and_comes_out_whole(using, tmp_path):
    (source := tmp_path / "source/sub dir").mkdir(parents=True)
    (source / "empty").mkdir()
    (source / "tool").write_bytes(content := os.urandom(3_000_000))
    (source / "tool").chmod(0o750)
    (source.parent / os.fsdecode(b"\xff\n")).symlink_to("sub dir/tool")

    async def work(environment):
        await environment.upload_dir(source.parent, "/new/place")
        await environment.upload_file(source / "tool", "/app")
        await environment.download_dir("/new/place", tmp_path / "back")
        await environment.download_file("/app/tool", tmp_path / "one/tool")
        only = {"source_dir": "/new", "target_dir": tmp_path / "some"}
        await environment.download_dir_filtered(**only, include=["*/tool"])
        for missing in (environment.download_file, environment.download_dir):
            with pytest.raises(FileNotFoundError, match="/nothing"):
                await missing("/nothing", tmp_path / "nothing")
        with pytest.raises(IsADirectoryError):
            await environment.download_file("/new", tmp_path / "nothing")
        with pytest.raises(NotADirectoryError):
            await environment.upload_dir(source, "/app/tool/below")

    using(work)
    for copy in ("back/sub dir/tool", "one/tool", "some/place/sub dir/tool"):
        assert (tmp_path / copy).read_bytes() == content
        assert stat.S_IMODE((tmp_path / copy).stat().st_mode) == 0o750
    assert (tmp_path / "back/sub dir/empty").is_dir()
    assert (tmp_path / os.fsdecode(b"back/\xff\n")).read_bytes() == content
    assert len(list((tmp_path / "some").rglob("*"))) == 3


def test_what_comes_out_is_bounded_scanned_and_stays_in_its_folder(using, tmp_path, operator_file):
    planting = """
    mkdir -p out/a huge; cd out; mkfifo pipe; echo $GITHUB_TOKEN > tool; chmod 6777 tool
    ln -s /etc/passwd absolute; ln -s ../x up; ln -s .. a/top; ln -s a/top/.. round
    truncate -s 1000G ../huge/sparse; ln -s /proc/self /app/own
    """

    async def work(environment):
        assert not (await environment.exec(planting)).return_code
        await environment.download_dir("/app/out", tmp_path / "out")
        with pytest.raises(OSError, match="over the limit on artifacts"):
            await environment.download_dir("/app/huge", tmp_path / "huge")
        with pytest.raises(PermissionError):
            await environment.download_dir("/app/own", tmp_path / "own")

    evidence = using(work, task=operator_file("sandbox: {limits: {artifacts: 2MiB}}", TOKEN))
    assert sorted(each.name for each in (tmp_path / "out").rglob("*")) == ["a", "tool", "top"]
    assert stat.S_IMODE((tmp_path / "out/tool").stat().st_mode) == 0o755
    assert (tmp_path / "huge/sparse").stat().st_size <= 2 << 20
    assert evidence.events(type="leak") and evidence.events(limit="artifacts")


def test_an_upload_follows_no_link_that_the_agent_left(using, tmp_path):
    (tmp_path / "logs/bin").mkdir(parents=True)
    for name in ("passwd", "bin/planted"):
        (tmp_path / "logs" / name).write_text("the agent's")

    async def work(environment):
        await environment.exec("ln -s /etc/passwd /bin .", user="agent")
        await environment.upload_dir(tmp_path / "logs", "/app")
        check = "grep -q root /etc/passwd && test ! -e /bin/planted -a -f /app/bin/planted"
        assert not (await environment.exec(check)).return_code

    using(work)


def test_harbor_blanks_only_keys_in_evidence(tmp_path):
    spare(tmp_path / "tightbox")
    secrets = [f"1{os.urandom(16).hex()}", "test"]

    def scrubbed(name):
        return trial.scrub_file_text(tmp_path / name, " ".join(secrets), secrets)

    assert scrubbed("tightbox/trial.json") == "[REDACTED] test"
    assert scrubbed("agent/tightbox/trial.json") == "[REDACTED] [REDACTED]"


@pytest.mark.parametrize(
    "entry",
    [
        ["file", "../escaped", 0o644],
        ["file", "/escaped", 0o644],
        ["folder", "a/" * 70 + "b", 0o755],
        ["link", "", "/"],
        ["device", "null", 0],
        ["file", "cut-short", 0o644],
    ],
)
def test_a_forged_stream_is_refused(tmp_path, entry):
    lines = [json.dumps(each).encode() + b"\n" for each in (["folder", "", 0o755], entry)]
    with pytest.raises(ValueError, match=r"^it "):
        Download(str(tmp_path / "in"), FOLDER, 2**20).receive(io.BytesIO(b"".join(lines)))
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [("*.log", True), ("b", True), ("a/b", True), ("./a", True), ("./b", False), ("c", False)],
)
def test_exclusions_are_tars(pattern, excluded):
    assert excluding([pattern])(Entry("file", ("a", "b", "c.log"))) != excluded
