"""Where the search looks, its bounds, and its cache."""

import base64
import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.audits.static.conftest import detections
from tightbox.audits.analyser import run_analyser
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.readers.image import SEARCHED
from tightbox.audits.readers.task import open_task, read_task
from tightbox.audits.static.search import archives, memo, scanner, text, trees
from tightbox.audits.verdict import Inconclusive
from tightbox.evidence.folders import cache_folder
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.taskfile.ceiling import load_under

SECRETS, FIXTURE = "credentials.foreign-secrets", "sandbox: {workspace: fixture}"


def token():
    return mint(CredentialSpec("", CredentialKind.GITHUB)).value.encode()


def tar_of(content, name="a/notes"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo(name)).size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def zip_of(content):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/notes", content)
    return file.getvalue()


@pytest.fixture
def fixture(tmp_path):
    (tmp_path / "fixture").mkdir()
    return tmp_path / "fixture"


@pytest.fixture
def look(trials):
    return lambda task=FIXTURE: detections(SECRETS, trials.load(task))


@pytest.mark.parametrize(
    "wrap",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        archives.zstd.compress,
        zip_of,
        lambda data: b"#!/usr/bin/python3\n" + zip_of(data),
        lambda data: gzip.compress(tar_of(zip_of(data))),
        lambda data: gzip.compress(data + b"\n" + os.urandom(300_000))[:-5000],
        lambda data: b'{"a": "%s"}' % base64.b64encode(gzip.compress(data)),
        lambda data: base64.encodebytes(zip_of(data)),
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.decode().encode("utf-16-be"),
        lambda data: bytes(2_000_000) + data,
    ],
)
def test_a_secret_is_found_however_it_is_wrapped(look, fixture, wrap):
    (fixture / "data").write_bytes(wrap(token()))
    (found,) = look()
    assert found.subject.startswith("./fixture/data")


def test_what_is_searched_and_what_is_not(look, fixture, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK", 20_000)
    (fixture / "grader").mkdir()
    (fixture / "grader/key").write_bytes(token())
    (tmp_path / "outside").write_bytes(token())
    (fixture / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(fixture / "pipe")
    (fixture / "long").write_bytes(b"\n" * 39_990 + token() + b"\n" + token())
    (fixture / os.fsdecode(b"odd\xff\n")).write_bytes(token())
    found = look(f"{FIXTURE}\ngrader: {{run: 'true', source: fixture/grader}}")
    places = [each.evidence.split(" ")[0].removeprefix(f"{fixture}/") for each in found]
    assert places == ["long:39991", "long:39992", "odd\udcff\n:1"]


@pytest.mark.parametrize("then", ["true", "git gc -q", "git bundle create -q b main; rm -rf .git"])
def test_a_file_since_removed_from_git_is_searched(shell, look, then):
    commit = (
        f"git init -qb main fixture; cd fixture; echo {token().decode()} > .env; git add .; c 1"
    )
    shell(commit)
    (shown,) = look()
    assert shown.subject.startswith("./fixture/.env:github-token:")
    shell("cd fixture; git rm -q .env; c 2", then)
    (found,) = look()
    assert "/.env:1 (in git's history)" in found.evidence


def test_a_mock_that_serves_an_archive_and_a_variable_that_holds_one(look, tmp_path):
    (tmp_path / "release.zip").write_bytes(zip_of(token()))
    packed = base64.b64encode(gzip.compress(token())).decode()
    found = look(
        f"sandbox: {{env: {{DATA: {packed}}}}}\nmocks: [{{host: a.test, file: release.zip}}]"
    )
    assert sorted(each.channel for each in found) == ["env", "mock"]


def test_a_members_name_cannot_lead_out(look, fixture, tmp_path):
    (fixture / "a.tar").write_bytes(tar_of(token(), f"../../..{tmp_path}/escaped"))
    assert look()
    assert not (tmp_path / "escaped").exists()


def nested(depth):
    return gzip.compress(nested(depth - 1)) if depth else b"text"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: bz2.compress(bytes(3_000_000)), "expands too far"),
        (lambda: zip_of(bz2.compress(bytes(3_000_000))), "expands too far"),
        (lambda: nested(scanner.MAX_DEPTH + 1), "other archives"),
        (lambda: b"7z\xbc\xaf\x27\x1c" + os.urandom(40), "cannot open 7z"),
    ],
)
def test_what_is_past_a_bound_does_not_hold(look, fixture, monkeypatch, content, cause):
    monkeypatch.setattr(scanner, "ALLOWANCE", 1_000_000)
    (fixture / "data").write_bytes(content())
    with pytest.raises(Inconclusive, match=cause):
        look()


@pytest.mark.parametrize("name", ["./fixture/old/a.7z", "./fixture/old", "./fixture"])
def test_a_waiver_accepts_by_name_what_cannot_be_opened(trials, fixture, tmp_path, name):
    def results(expires="2999-01-01", name=name):
        waiver = (
            f"{{finding: 'search.skipped:{name}', reason: Ours, owner: Al, expires: {expires}}}"
        )
        task = trials.load(f"{FIXTURE}\ngrader: {{run: 'true', source: g}}\nwaivers: [{waiver}]")
        workload = read_task(task)
        return [run_analyser(each, workload, tmp_path) for each in ANALYSERS if each.id in SEARCHED]

    (tmp_path / "g").mkdir()
    (fixture / "old").mkdir()
    (fixture / "old/a.7z").write_bytes(b"7z\xbc\xaf\x27\x1c" + os.urandom(40))
    for each in (*results("2001-01-01"), *results(name="./fixture/ol")):
        assert each.verdict == "inconclusive"
        assert each.detail.endswith("a waiver of search.skipped:./fixture/old/a.7z.")
    accepted = [(each.verdict, each.findings[0].id) for each in results()]
    assert accepted == [("waived", f"search.skipped:{name}")] * 4


@pytest.mark.parametrize(
    "script",
    [
        "(seq 99999; echo $V) > log",
        "echo $V > a; tar czf a.tgz a; rm a",
        'echo "the value is $V" | base64 > a',
        "git init -q; echo $V > k; git add k; c 1; git rm -q k; c 2; git gc -q",
    ],
)
def test_the_callers_value_is_sought_everywhere(trials, shell, fixture, monkeypatch, script):
    monkeypatch.setattr(trees, "SETTLED_SECONDS", 0)
    value, task = f"Own-{os.urandom(12).hex()}", trials.load(FIXTURE)
    shell(f"cd fixture; V={value}", script)
    for own, count in ((value + "0", 0), (value, 1), (value, 1), (value + "0", 0)):
        monkeypatch.setenv("ACME_TOKEN", own)
        assert len(detections("credentials.callers-secrets", task)) == count
    kept = (path.read_bytes() for path in cache_folder().glob("searches/*/index"))
    assert not any(value.encode() in each for each in kept)


def test_a_tree_past_the_bound_does_not_hold(look, fixture, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_BYTES", 100)
    (fixture / "data").write_text("a" * 1000)
    with pytest.raises(Inconclusive, match="search stopped"):
        look()


@pytest.mark.parametrize("rootfs", ["system", "system.tar"])
def test_a_rootfs_is_searched(shell, look, rootfs):
    shell("mkdir -p system/bin system/root; cd system", f"echo {token().decode()} > root/.netrc")
    shell("tar cf system.tar -C system .")
    (found,) = look(f"sandbox: {{rootfs: {rootfs}}}")
    assert found.subject.startswith("rootfs:/root/.netrc:")


def test_a_tool_is_searched(shell, look, tmp_path, monkeypatch):
    shell("mkdir tool", f"printf '#!/bin/sh\\n# {token().decode()}' > tool/ask; chmod +x tool/ask")
    monkeypatch.setenv("PATH", f"{tmp_path}/tool:{os.defpath}")
    assert [each.channel for each in look("sandbox: {tools: [ask]}")] == ["tool"]


def test_nothing_is_prepared_for_a_task_beyond_its_ceiling(trials, tmp_path):
    (tmp_path / "ceiling.yaml").write_text("version: 1\nnetwork: {allow: [a.test]}")
    task = trials.load("network: {allow: [b.test]}")
    with open_task(load_under(task.path, tmp_path / "ceiling.yaml")) as workload:
        assert not workload.cached
        assert "exceeds its ceiling" in workload.doubt_about(SECRETS)


class TestCache:
    @pytest.fixture(autouse=True)
    def searched(self, fixture, tmp_path, monkeypatch):
        """The names of the files that were searched, and not looked up."""
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(trees, "SETTLED_SECONDS", 0)
        (fixture / "large").write_text("some words\n" * 10_000)
        names, search = [], scanner.secrets_in_file
        monkeypatch.setattr(
            scanner, "secrets_in_file", lambda name, data: names.append(name) or search(name, data)
        )
        return names

    def test_concurrent_audits_search_once_and_keep_no_value(self, trials, fixture, searched):
        (fixture / "notes").write_bytes(secret := token())
        task = trials.load(FIXTURE)
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(lambda _: detections(SECRETS, task), range(8)))
        assert [len(each) for each in found] == [1] * 8
        assert sorted(searched) == ["workspace/large", "workspace/notes"]
        kept = [path.read_bytes() for path in cache_folder().rglob("*") if path.is_file()]
        assert any(b"GitHub token" in each for each in kept)
        assert not any(secret[4:] in each for each in kept)

    def test_only_a_changed_file_is_searched_again(self, look, fixture, searched, monkeypatch):
        monkeypatch.setattr(trees, "SETTLED_SECONDS", 1000)
        (notes := fixture / "notes").write_bytes(b" " * len(token()))
        assert not look()
        before = notes.stat()
        notes.write_bytes(token())
        os.utime(notes, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert look()
        assert searched == ["workspace/large", "workspace/notes", "workspace/notes"]

    def test_an_edit_that_keeps_size_and_time_is_seen(self, look, fixture):
        (notes := fixture / "notes").write_bytes(b" " * len(token()))
        assert not look()
        before = notes.stat()
        while notes.stat().st_ctime_ns == before.st_ctime_ns:
            notes.write_bytes(token())
        os.utime(notes, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert look()

    def test_other_code_searches_again(self, look, searched, monkeypatch):
        look()
        monkeypatch.setattr(memo, "code_digest", lambda: "other")
        look()
        assert len(searched) == 2

    def test_a_damaged_cache_changes_no_answer(self, look, fixture):
        (fixture / "notes").write_bytes(token())
        expected = look()
        for path in (*cache_folder().rglob("index"), *cache_folder().rglob("*.sqlite")):
            path.write_bytes(path.read_bytes()[:50])
        assert look() == look() == expected

    def test_what_is_old_is_pruned(self, look):
        look()
        memo.forget_searches(3600)
        assert list(cache_folder().rglob("index"))
        memo.forget_searches(-1)
        assert not list((cache_folder() / memo.SEARCHES).iterdir())
