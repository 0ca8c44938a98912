"""Layers are resolved within the image's root, checked, bounded and shared."""

import gzip
import io
import os
import tarfile

import pytest

from tests.lab.boxes import changes, output
from tests.lab.images import busybox, file, folder, hard_link, layer, symlink, write_layout
from tightbox import SandboxError
from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.images import archive
from tightbox.sandboxes.images.files import LAYERS
from tightbox.sandboxes.images.image import ImageError, PackedLayer, digest_of
from tightbox.sandboxes.images.tree import Listed, Tree

GIB = 2**30


def members(data, plain=None):
    packed = PackedLayer(digest_of(data), len(data), digest_of(data if plain is None else plain))
    found = archive.members_of(io.BufferedReader(io.BytesIO(data)), packed)
    return [Listed(e.path, e.item, e.original, 0, b"".join(e.content).decode()) for e in found]


def files(*layers):
    tree = Tree()
    for each in layers:
        tree = tree.with_layer(members(layer(each)))
    return {p: n.text or n.item.content for p, n in tree.walk() if n.item.kind != "folder"}


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([{"../../a": "1", "/b": "2", "c/../../d": "3"}], {"/a": "1", "/b": "2", "/d": "3"}),
        ([{"out": symlink("/etc"), "out/a": "1"}], {"/out": "/etc", "/etc/a": "1"}),
        ([{"x/up": symlink("../../..")}, {"x/up/a": "1"}], {"/x/up": "../../..", "/a": "1"}),
        ([{"a": symlink("/b"), "b": "1"}, {"a": "2"}], {"/a": "2", "/b": "1"}),
        ([{"a": "1"}, {"b": hard_link("../../a"), "a": "2"}], {"/a": "2", "/b": "1"}),
        ([{"d/a": "1", "e": "2"}, {".wh.d": ""}], {"/e": "2"}),
        ([{"d/a": "1"}, {"d/b": "2", ".wh.d": ""}], {"/d/b": "2"}),
        ([{"d/e/a": "1"}, {"d/e/b": "2", "d/.wh..wh..opq": ""}], {"/d/e/b": "2"}),
        ([{"d/a": "1", "b": "2"}, {"d/.wh..": "", "d/.wh...": ""}], {"/d/a": "1", "/b": "2"}),
        ([{"d/a": "1"}, {"d": "2"}, {"d": folder()}], {}),
        ([{"a": "1"}, {"a": file(type=tarfile.CHRTYPE), "b": file(type=tarfile.BLKTYPE)}], {}),
    ],
)
def test_every_name_stays_in_the_root(layers, expected):
    assert files(*layers) == expected


def test_a_later_layer_leaves_the_tree_beneath_it_as_it_was():
    lower = Tree().with_layer(members(layer({"d/a": "1", "d/b": "2", "e/c": "3"})))
    upper = lower.with_layer(members(layer({"d/.wh.a": "", "d/n": "4"})))
    assert [path for path, _ in lower.walk()] == ["/d", "/d/a", "/d/b", "/e", "/e/c"]
    found = {path: node.item.kind for path, node in upper.changes_from(lower)}
    assert found == {"/d": "folder", "/d/a": "gone", "/d/n": "file"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"a": hard_link("/etc/passwd")}, "no file of the image"),
        ({"d": folder(), "a": hard_link("d")}, "no file of the image"),
        ({"a": symlink("a"), "a/b": "1"}, "too many links"),
        ({"a": "1", "a/b": "2"}, "not a folder"),
        ({"d/" * 300 + "a": "1"}, "too long"),
        ({"n" * 256: "1"}, "too long"),
        ({"a": symlink("")}, "empty"),
    ],
)
def test_a_layer_that_no_file_system_could_hold_is_refused(content, cause):
    with pytest.raises(ImageError, match=cause):
        files(content)


def test_damage_is_never_taken_for_the_end():
    whole = layer({"a": "1", "b": "2" * 2000})
    for damaged in (whole[:1030] + b"?" + whole[1031:], whole[:1100], whole[:2100], b"text"):
        with pytest.raises(ImageError, match="not a whole tar file"):
            members(damaged)
    with pytest.raises(ImageError, match="not a whole tar file"):
        members(gzip.compress(whole)[:-20], whole)
    with pytest.raises(ImageError, match="has the digest"):
        members(whole, whole + b"\0")


def test_layers_that_real_tools_end_early_are_whole():
    assert members(b"") == members(bytes(1024)) == []
    assert [each.text for each in members(layer({"a": "1"})[:513])] == ["1"]


def test_a_size_past_the_limit_is_refused_from_its_header():
    info = tarfile.TarInfo("large")
    info.size = 65 * GIB
    with pytest.raises(ImageError, match="over 64 GiB"):
        members(info.tobuf())


def test_no_attribute_that_grants_or_speaks_to_the_overlay_is_kept():
    names = ("user.note", "user.overlay.opaque", "security.capability", "trusted.overlay.redirect")
    data = layer({"a": file(pax_headers={f"SCHILY.xattr.{name}": "y" for name in names})})
    packed = PackedLayer("", 0, digest_of(data))
    (member,) = archive.members_of(io.BufferedReader(io.BytesIO(data)), packed)
    assert member.attributes == {"user.note": b"y"}


def test_images_share_their_first_layers_and_no_copy_is_set_id(boxes, tmp_path):
    def unpacked():
        return {each for each in (cache_folder() / LAYERS).glob("*") if not each.suffix}

    base = [busybox(), layer({"opt/s": file(os.urandom(8).hex(), mode=0o6755), "tmp/t": "kept"})]
    counts = []
    for name in ("one", "two"):
        top = layer({"opt/name": name, "opt/other": hard_link("opt/s")})
        image = write_layout(tmp_path / name, [*base, top])
        before = unpacked()
        with boxes.new(f"sandbox: {{image: '{image}'}}") as box:
            shown = output(box, "cat /opt/name /tmp/t; stat -c ' %a' /opt/s /opt/other")
            assert (shown, changes(box)) == (f"{name}kept 6755\n 6755\n", {})
        counts.append(len(new := unpacked() - before))
        assert not any(e.lstat().st_mode & 0o6000 for each in new for e in each.rglob("*"))
    assert counts[0] >= 2
    assert counts[1] == 1


def test_a_refused_layer_names_the_image_and_leaves_nothing(boxes, tmp_path):
    image = write_layout(tmp_path / "image", [busybox(), os.urandom(2000)])
    with pytest.raises(SandboxError, match=r"cannot be used\. Its layer sha256:.* not a whole tar"):
        boxes.new(f"sandbox: {{image: '{image}'}}").open()
    assert not list(cache_folder().glob("layer*/*.unfinished"))
