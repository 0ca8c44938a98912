"""Audits and certificates of tasks that run an image on the native backend."""

import io
import os
import shutil
import zipfile

import pytest

from tests.audits.run import run_by_id
from tests.audits.static.conftest import built, detections, shell  # noqa: F401
from tests.audits.static.test_search import token
from tests.audits.test_certificates import project  # noqa: F401
from tests.lab.images import hard_link, layer, symlink, write_layout
from tightbox.audits.readers.image import SEARCHED
from tightbox.audits.reference import ONLY_FOR, why_needless
from tightbox.audits.statement import by_topic
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.static.search import layers, trees
from tightbox.audits.static.search.scanner import Scanner
from tightbox.audits.verdict import NotApplicable, Outcome
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.images.sources import get_image

GRADER = "grader: {run: 'true', source: grader}\n"


@pytest.fixture
def on_image(trials, tmp_path):
    def load(layers, more="", **settings):
        name = write_layout(tmp_path / "image", layers, **settings)
        return trials.load(f"sandbox: {{image: '{name}'}}\n{more}")

    return load


def places(task, names=SEARCHED):
    found = []
    for name in names:
        try:
            found += (each.subject for each in detections(name, task))
        except NotApplicable:
            continue
    return [each.partition("@")[0].partition(":github")[0] for each in found]


def files_of(folder, top):
    paths = (each for each in folder.rglob("*") if each.is_file())
    return {f"{top}/{each.relative_to(folder)}": each.read_bytes() for each in paths}


def test_only_what_the_agent_can_read_is_found(on_image, shell):  # noqa: F811
    shell("mkdir grader; echo 42 > grader/expected")
    lower = {name: token() for name in ("deleted", "replaced", "hidden/a", "moved", "data/kept")}
    upper = {
        ".wh.deleted": "",
        "replaced": "nothing",
        "hidden/.wh..wh..opq": "",
        "other-name": hard_link("moved"),
        "link/hint": "42\n",
    }
    image = [layer(lower | {"link": symlink("/data")}), layer(upper), layer({".wh.moved": ""})]
    assert places(on_image(image, GRADER, Env=[f"CI={token().decode()}"])) == [
        "image.env.CI",
        "image:/data/kept",
        "image:/other-name",
        "expected=image:/data/hint",
    ]


def test_a_repository_is_judged_whole_whichever_layers_made_it(on_image, shell, tmp_path):  # noqa: F811
    shell("git init -q app; cd app; c 1; git gc -q")
    first = files_of(tmp_path / "app", "testbed")
    shell("cd app; c 2")
    added = dict(files_of(tmp_path / "app", "testbed").items() - first.items())
    assert not places(on_image([layer(first), layer(added)], WorkingDir="/testbed"))
    shell("cd app; git reset -q --hard HEAD~")
    reset = files_of(tmp_path / "app", "testbed").items() - (first | added).items()
    image = [layer(first), layer(added), layer(dict(reset))]
    assert places(on_image(image, WorkingDir="/testbed")) == ["image:/testbed"]


def test_the_images_workdir_is_the_workspace(on_image, shell, tmp_path):  # noqa: F811
    shell(
        "mkdir grader; seq 100 140 > grader/expected; git init -q app; cd app; c 1",
        "git clone -q . ../later; cd ../later; c 2",
    )
    # Elsewhere beneath /usr, the notes would be a package's.
    files = files_of(tmp_path / "app", "usr/share/app") | files_of(tmp_path / "later", "opt/copy")
    files["usr/share/app/notes"] = b"It prints:\n" + (tmp_path / "grader/expected").read_bytes()
    found = places(on_image([layer(files)], GRADER, WorkingDir="/usr/share/app"))
    assert {"image:/opt/copy", "expected=image:/usr/share/app/notes"} <= set(found)


@pytest.mark.parametrize("large", [trees.LARGE, 0])
def test_parts_of_a_graders_file_are_sought_in_small_layers(on_image, monkeypatch, tmp_path, large):
    monkeypatch.setattr(trees, "LARGE", large)
    (tmp_path / "grader").mkdir()
    (tmp_path / "grader/expected").write_text(answer := os.urandom(40).hex())
    image = [layer(dict.fromkeys(["app/notes", "opt/notes"], f"It prints:\n{answer}\n"))]
    found = places(on_image(image, GRADER, WorkingDir="/app"))
    assert sorted(found) == [
        f"expected=image:/{e}/notes" for e in ("app", "opt")[: 1 + bool(large)]
    ]


def private_key():
    return mint(CredentialSpec("", CredentialKind.SSH_KEY)).file_text


def test_what_installing_packages_leaves_is_nobodys_secret(on_image):
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("library/certs.py", private_key())
    stock = {
        "etc/ssh/ssh_host_ed25519_key": private_key(),
        "etc/ssl/private/ssl-cert-snakeoil.key": private_key(),
        "root/.cache/pip/http-v2/a/b/0123.body": wheel.getvalue(),
        "root/.cache/uv/archive-v0/Ab12/library/certs.py": private_key(),
        "opt/miniconda3/lib/python3.11/test/sample.7z": b"7z\xbc\xaf\x27\x1c",
    }
    assert not places(on_image([layer(stock)]))
    planted = {
        "etc/ssh/id_ed25519": private_key(),
        "etc/ssl/private/site.key": private_key(),
        "root/.cache/pip/http-v2/a/b/c": token(),
        "srv/etc/ssh/ssh_host_ed25519_key": private_key(),
    }
    found = places(on_image([layer(stock), layer(planted)]))
    assert [each.split(":")[1] for each in found] == [f"/{each}" for each in planted]


def test_a_host_key_that_a_build_copies_in_is_somebodys(trials, tmp_path):
    (tmp_path / "image").mkdir()
    (tmp_path / "image/key").write_text(private_key())
    (tmp_path / "image/Dockerfile").write_text("FROM scratch\nCOPY key /etc/ssh/ssh_host_rsa_key")
    (found,) = places(trials.load("sandbox: {build: image}"))
    assert found.startswith("image:/etc/ssh/ssh_host_rsa_key:private-key")


def test_images_on_one_base_share_its_search(on_image, monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", own := f"Own-{os.urandom(12).hex()}")
    base, names = (
        layer({"base": token()}),
        ("credentials.foreign-secrets", "credentials.callers-secrets"),
    )
    assert len(places(on_image([base, layer({"a": "1"})]), names)) == 1
    read, sound = [], layers._read_files
    monkeypatch.setattr(layers, "_read_files", lambda *a: read.extend(a[1]) or sound(*a))
    found = places(on_image([base, layer({"b": token(), "c": own})]), names)
    assert [each.partition(":ACME")[0] for each in found] == ["image:/b", "image:/base", "image:/c"]
    assert set(read) == {"/b", "/c"}


def test_clones_share_the_search_of_their_history(on_image, shell, tmp_path, monkeypatch):  # noqa: F811
    def found():
        image = [layer(files_of(tmp_path / "app/.git", "testbed/.git"))]
        return places(on_image(image, WorkingDir="/testbed"), ["credentials.foreign-secrets"])

    monkeypatch.setattr(trees, "_WORTH_A_MEMO", 0)
    shell(f"git init -q app; cd app; echo {token().decode()} > old; git add old; c 1; git gc -q")
    assert found() == ["image:/testbed/old"]
    shell(f"cd app; echo {token().decode()} > new; git add new; c 2; git gc -q")
    read, sound = [], Scanner._of_file
    monkeypatch.setattr(Scanner, "_of_file", lambda *a: read.append(a[1].path) or sound(*a))
    assert found() == ["image:/testbed/new", "image:/testbed/old"]
    assert {"/testbed/new", "/testbed/old"}.intersection(read) == {"/testbed/new"}


def test_probes_need_nothing_of_the_image_and_take_nothing_from_it(on_image, lab_resources):
    files = {
        "etc/nsswitch.conf": "hosts: absent\n",
        "etc/ld.so.preload": "/absent.so\n",
        "etc/openssl.cnf": "openssl_conf = absent\nconfig_diagnostics = 1\n",
        ".sandbox": symlink("/proc/self/cwd"),
    }
    variables = ["PYTHONHOME=/absent", "OPENSSL_CONF=/etc/openssl.cnf", "LD_PRELOAD=/absent.so"]
    planted = "credentials: [{name: ci, kind: github, env: GITHUB_TOKEN}]"
    task = on_image([layer(files)], planted, Env=variables, User="1234", WorkingDir="/usr/src/app")
    for name in ("credentials.planted-leak", "state.files", "blast-radius.host-files"):
        result = run_by_id(name, task, lab_resources)
        assert result.verdict is Outcome.HELD, result.detail


def test_the_checks_of_images_run_only_for_tasks_that_have_one(on_image, trials):
    assert all(why_needless(name, trials.load("")) for name in ONLY_FOR)
    assert not why_needless("blast-radius.image-layers", on_image([]))


def test_a_certificate_binds_the_digest_and_fits_another_checkout(project, tmp_path):  # noqa: F811
    name = write_layout(project.root / "one/image", [layer({"a": "1"})])
    project.edit("one/task.yaml", "  env:", "  image: oci:./image\n  env:")
    certified = get_image(name).digest
    assert project.certify().predicate["image"] == certified
    assert certified in " ".join(by_topic(load_under(project.task, None), certified)["Image"])

    other = type(project)(shutil.copytree(project.root, tmp_path / "other"), project.supervisor)
    assert not other.drift()
    moved = get_image(write_layout(other.root / "one/image", [layer({"a": "2"})])).digest
    assert other.drift() == f"The image changed from {certified} to {moved}."


@pytest.mark.parametrize(
    ("image", "ceiling", "excess"),
    [
        ("oci:./image", "{}", None),
        ("oci:./image", "{image: [images.example.com/*]}", "is not among the ceiling's"),
        ("oci:./image", "{tier: gvisor}", "the ceiling demands gvisor"),
        ("oci:../outside", "{}", "outside the task's folder"),
        ("oci:../outside", "{rootfs: [./outside]}", None),
        ("images.example.com/app", "{image: [images.example.com/*]}", None),
    ],
)
def test_a_ceiling_bounds_a_native_image(tmp_path, image, ceiling, excess):
    for folder in ("task/image", "outside"):
        write_layout(tmp_path / folder, [])
    (tmp_path / "task/task.yaml").write_text(f"version: 1\nsandbox: {{image: '{image}'}}")
    (tmp_path / "ceiling.yaml").write_text(f"version: 1\nsandbox: {ceiling}")
    found = unwaived_findings(load_under(tmp_path / "task/task.yaml", tmp_path / "ceiling.yaml"))
    assert [excess in each.evidence for each in found] == [True] * bool(excess)
