"""What a small image can cost the host, and images that are odd but sound."""

import io
import os
import tarfile
from pathlib import Path

import pytest

from tests.lab.boxes import output
from tests.lab.images import file, hard_link, layer, symlink, write_layout
from tightbox import SandboxError
from tightbox.sandboxes import manifest
from tightbox.sandboxes.images import archive, jobs, tree
from tightbox.sandboxes.images.files import tree_of
from tightbox.sandboxes.images.image import ImageError, PackedLayer, digest_of
from tightbox.sandboxes.images.sources import get_image
from tightbox.sandboxes.images.tree import Listed, Tree
from tightbox.sandboxes.layers.layer import FILE, GONE, LINK, Item


def listed(path, size=0, original=None):
    return Listed(path, Item(GONE if original else FILE, size=size), original, size, None)


def with_global_header(fields):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", pax_headers=fields) as tar:
        tar.addfile(tarfile.TarInfo("a"))
    return data.getvalue()


def read(data):
    packed = PackedLayer("", len(data), digest_of(data))
    return [each.path for each in archive.members_of(io.BufferedReader(io.BytesIO(data)), packed)]


def test_headers_that_would_cost_too_much_are_refused():
    holes = {"GNU.sparse.map": "0,1,2,1", "GNU.sparse.size": "3"}
    (large := tarfile.TarInfo("a")).type, large.size = tarfile.XHDTYPE, 2**30
    causes = {
        with_global_header({f"key{number}": "v" for number in range(100)}): "headers are too large",
        large.tobuf(): "headers are too large",
        layer(dict.fromkeys("abc", file(pax_headers={"a": "b" * 6 * 2**20}))): "too large",
        layer({"a": file("xx", pax_headers=holes)}): "not whole blocks",
        layer({"a": symlink("b" * 4096)}): "over 4095 bytes",
    }
    for data, cause in causes.items():
        with pytest.raises(ImageError, match=cause):
            read(data)
    assert read(with_global_header({"comment": "f" * 64})) == ["/a"]


def test_a_repeated_whiteout_looks_at_each_file_once(monkeypatch):
    looks, hide = [], tree._Growing._hide
    monkeypatch.setattr(tree._Growing, "_hide", lambda *given: looks.append(hide(*given)))
    own = [listed(f"/d/e/{number}") for number in range(100)]
    whiteouts = [listed("/d/.wh..wh..opq"), listed("/.wh.d")] * 100
    top = Tree().with_layer([listed("/d/e/old")]).with_layer([*own, *whiteouts])
    assert [path for path, _ in top.walk("/d/e")] == [each.path for each in own]
    assert len(looks) < 300


def test_the_files_of_all_layers_count_together_by_their_real_paths(monkeypatch):
    monkeypatch.setattr(tree, "_MAX_MEMORY", 100_000)
    link = Listed("/l", Item(LINK, content="/".join(["d" * 200] * 10)), None, 0, None)
    members = [listed(f"/l/{number}") for number in range(20)]
    lower = Tree().with_layer([link, *members])
    with pytest.raises(ImageError, match="too many files"):
        lower.with_layer(members)


def test_a_new_name_for_a_lower_file_costs_one_copy():
    lower = Tree().with_layer([listed("/a", 10), listed("/b", original="/a")])
    upper = lower.with_layer([listed(name, original="/a") for name in ("/c", "/d")])
    assert (lower.cost.stored, upper.cost.stored) == (10, 20)


def test_a_repeated_layer_earns_no_more_room(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "_FREE_GROWTH", 0)
    data = layer({"a": os.urandom(100_000) + b"x" * 9_000_000})
    layers = get_image(write_layout(tmp_path, [data] * 3, compression="zstd")).layers
    assert tree_of(layers[:2])
    with pytest.raises(ImageError, match="expand to over 200 times"):
        tree_of(layers)


def test_a_file_with_many_names_is_read_once(tmp_path, monkeypatch):
    (top := tmp_path / "files").mkdir()
    (top / "a").write_text("one")
    os.link(top / "a", top / "b")
    reads, content_of = [], manifest.content_of
    monkeypatch.setattr(manifest, "content_of", lambda *e: reads.append(e[0]) or content_of(*e))
    manifest.write_manifest(tmp_path, "files")
    assert len(reads) == 2
    (top / "a").write_text("two")
    assert dict(manifest.differences(tmp_path)) == {"files/a": "changed", "files/b": "changed"}
    assert len(reads) == 3


def test_what_no_sandbox_gets_is_left_out_whatever_the_umask(boxes):
    names = {"user.": "a", "user.a\0b": "a", "user.large": "a" * 60_000}
    odd = {
        "bin/sh": file(Path("/bin/busybox").read_bytes(), mode=0o755),
        "odd/a": file(os.urandom(4), pax_headers={f"SCHILY.xattr.{k}": names[k] for k in names}),
        "odd/device": file(type=tarfile.CHRTYPE),
        "odd/same": hard_link("odd/device"),
    }
    image = write_layout(boxes.folder / "image", [layer(odd)], User="1234")
    before = os.umask(0o077)
    try:
        with boxes.new(f"sandbox: {{image: '{image}'}}") as box:
            assert output(box, "echo /odd/* /etc/resolv.*") == "/odd/a /etc/resolv.conf\n"
    finally:
        os.umask(before)


def test_a_wrong_name_or_setting_gets_a_message(tmp_path):
    image = get_image(write_layout(tmp_path, [layer({"a": ""})]))
    for digest in (image.id, image.layers[0].digest):
        with pytest.raises(SandboxError, match="as NAME@DIGEST"):
            get_image(digest)
    with pytest.raises(SandboxError, match="holds a zero byte"):
        get_image(write_layout(tmp_path, [], Env=["A=\0"]))
