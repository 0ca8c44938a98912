"""Images from OCI layouts and archives."""

import bz2
import gzip
import json
import lzma
import os
import shutil
from pathlib import Path

import pytest

from tests.lab import images
from tests.lab.boxes import output
from tests.lab.images import layer, symlink, write_archive, write_layout
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.images import ImagePattern
from tightbox.netpolicy.task import under_ceiling
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.images import store
from tightbox.sandboxes.images.archive import zstd
from tightbox.sandboxes.images.image import ImageError
from tightbox.sandboxes.images.sources import get_image


def fresh():
    return layer({"note": os.urandom(8).hex()})


def refusal(name):
    with pytest.raises(ImageError) as raised:
        get_image(name)
    assert not list(store.folder().glob("*.draft"))
    return str(raised.value)


@pytest.mark.parametrize(
    ("write", "name"), [(write_layout, "oci:./image"), (write_archive, "docker-archive:image")]
)
def test_a_trial_runs_the_image_beside_its_task_and_notices_a_change(boxes, write, name):
    for text in ("one", "two"):
        write(boxes.folder / "image", [images.busybox(), layer({"note": text})])
        with boxes.new(f"sandbox: {{image: '{name}'}}") as box:
            assert output(box, "cat /note") == text


def test_a_tasks_digest_does_not_depend_on_where_it_lies(tmp_path):
    write_layout(tmp_path / "a/image", [fresh()])
    (tmp_path / "a/task.yaml").write_text("version: 1\nsandbox: {image: 'oci:image:latest'}")
    shutil.copytree(tmp_path / "a", tmp_path / "b:%3A")
    tasks = [load_task(tmp_path / each / "task.yaml") for each in ("a", "b:%3A")]
    assert len({task.digest for task in tasks}) == 1
    assert len({get_image(task.sandbox.image).digest for task in tasks}) == 1


@pytest.mark.parametrize("name", ["oci:./none", "oci:task.yaml", "docker-archive:.", "oci:"])
def test_a_wrong_path_is_refused_at_its_line(boxes, name):
    with pytest.raises(TaskError, match=r"task\.yaml:2: sandbox\.image"):
        load_task(boxes.task(f"sandbox: {{image: '{name}'}}"))


def test_no_pattern_of_names_admits_a_local_image():
    for name in (f"oci:/a@sha256:{'a' * 64}", "docker-archive:/team/app:1"):
        patterns = ["**/app:*", "**@sha256:*", f"sha256:{'a' * 64}", "*/*/*", "**"]
        assert [each for each in patterns if ImagePattern(each).matches(name)] == ["**"]


def test_a_tag_chooses_among_a_layouts_images(tmp_path):
    layers = {tag: fresh() for tag in ("1", "docker.io/library/app:2")}
    for tag, data in layers.items():
        write_layout(tmp_path, [data], tag=tag, compression="zstd")
    for name, data in zip(("1", "app:2"), layers.values(), strict=True):
        assert get_image(f"oci:{tmp_path}:{name}").layers[0].diff_id == images.digest(data)
    assert "several images" in refusal(f"oci:{tmp_path}")
    assert "It has 1, docker.io/library/app:2." in refusal(f"oci:{tmp_path}:3")


def test_an_index_gives_this_machines_image(tmp_path):
    def entry(architecture, system="linux", **more):
        platform = {"os": system, "architecture": architecture, **more}
        return images.add_manifest(tmp_path, [fresh()]) | {"platform": platform}

    others = [entry("unknown", "unknown"), entry("s390x"), entry(images.ARCHITECTURE, "windows")]
    ours = [entry(images.ARCHITECTURE, variant="v3"), entry(images.ARCHITECTURE)]
    name = images.add_tag(tmp_path, images.add_index(tmp_path, others + ours))
    assert get_image(name).digest == ours[1]["digest"]
    images.add_tag(tmp_path, images.add_index(tmp_path, others[:2]))
    assert f"made for linux/s390x, and this machine is linux/{images.ARCHITECTURE}" in refusal(name)
    assert "linux/s390x" in refusal(write_archive(tmp_path / "a", [], architecture="s390x"))


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, zstd.compress])
def test_an_archive_may_be_compressed(tmp_path, pack):
    name = write_archive(path := tmp_path / "a", [data := fresh()])
    path.write_bytes(packed := pack(path.read_bytes()))
    assert get_image(f"{name}:example.test/app:1").layers[0].digest == images.digest(data)
    path.write_bytes(packed[:-40])
    assert "not a whole tar file" in refusal(name)


@pytest.mark.parametrize("kind", ["oci-archive", "docker-archive"])
def test_an_archive_may_hold_a_layout(tmp_path, kind):
    descriptor = images.add_manifest(layout := tmp_path / "layout", [fresh()], "gzip")
    images.add_tag(layout, descriptor)
    path = shutil.make_archive(str(tmp_path / "a"), "tar", layout)
    assert get_image(f"{kind}:{path}").digest == descriptor["digest"]


def test_the_newer_format_of_docker_save_is_checked_by_its_names(tmp_path):
    config = json.dumps(images.configuration([data := fresh()])).encode()
    files = {f"blobs/sha256/{images.digest(each)[7:]}": each for each in (config, data)}
    config_name, layer_name = files
    listed = [{"Config": config_name, "RepoTags": ["app:latest"], "Layers": [layer_name]}]
    files |= {"manifest.json": json.dumps(listed), "index.json": "{}"}
    for name in (config_name, layer_name):
        (tmp_path / "a").write_bytes(layer(files | {name: files[name] + b" "}))
        assert "should have the digest" in refusal(f"docker-archive:{tmp_path}/a")
    (tmp_path / "a").write_bytes(layer(files))
    assert get_image(f"docker-archive:{tmp_path}/a:app").id == images.digest(config)


def test_a_ceiling_bounds_where_a_local_image_lies(boxes):
    write_layout(boxes.folder / "elsewhere", [])

    def findings(ceiling):
        task = boxes.task("sandbox: {image: 'oci:../elsewhere'}", name="task/task.yaml")
        loaded = under_ceiling(load_task(task), load_ceiling(boxes.task(ceiling, name="c.yaml")))
        return [each.evidence for each in unwaived_findings(loaded)]

    (evidence,) = findings("network: {allow: []}")
    assert "outside the task's folder and the ceiling's sandbox.rootfs" in evidence
    assert not findings("sandbox: {rootfs: [elsewhere]}")


def test_an_archives_links_lead_only_to_its_members(tmp_path):
    (outside := tmp_path / "outside").write_bytes(data := fresh())

    def saved(target):
        listed = [{"Config": "config", "Layers": ["a/layer.tar"]}]
        files = {"manifest.json": json.dumps(listed), "a/layer.tar": symlink(target), "b": data}
        files["config"] = json.dumps(images.configuration([data]))
        (tmp_path / "a.tar").write_bytes(layer(files))
        return f"docker-archive:{tmp_path}/a.tar"

    for target in (str(outside), "../outside", "layer.tar"):
        assert "lacks its file a/layer.tar" in refusal(saved(target))
    assert get_image(saved("../b")).layers[0].digest == images.digest(data)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path, copy: path.symlink_to(copy), "leads out of the folder"),
        (lambda path, copy: os.mkfifo(path), "not a regular file"),
        (lambda path, copy: None, "lacks its file"),
        (lambda path, copy: path.write_bytes(b"x" + copy.read_bytes()[1:]), "has the digest"),
        (lambda path, copy: path.write_bytes(copy.read_bytes() * 2), "more than the 10240 bytes"),
    ],
)
def test_a_bad_blob_is_refused_and_leaves_nothing(tmp_path, spoil, cause):
    name = write_layout(tmp_path / "image", [data := fresh()])
    path = images.blob_file(tmp_path / "image", images.digest(data))
    spoil(path, copy := path.rename(tmp_path / "copy"))
    assert cause in refusal(name)
    assert not store.has_blob(images.digest(data))
    Path(copy).replace(path)
    assert get_image(name)


@pytest.mark.parametrize("index", ["", "[]", '{"manifests": [1]}', '{"manifests": [{}]}'])
def test_a_malformed_index_gets_a_message(tmp_path, index):
    (tmp_path / "index.json").write_text(index)
    assert "does not describe a container image" in refusal(f"oci:{tmp_path}")
