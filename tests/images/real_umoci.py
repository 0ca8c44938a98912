"""What a sandbox sees of an image is what umoci unpacks."""

import hashlib
import json
import random
import subprocess
import tarfile

import pytest

from tests.images.bases import base_tar
from tests.lab.boxes import output
from tests.lab.images import busybox, file, folder, hard_link, layer, symlink, write_layout

# What tightbox writes or mounts in every sandbox.
OWN = ("dev/", "proc/", "sys/", "etc/host", "etc/resolv.conf", "etc/ssl/certs/")
TAR = "tar --create --numeric-owner --sort=name --xattrs --xattrs-include=user.* --format=pax"
LIST = """
import sys
with Sandbox("task.yaml") as box:
    done = box.exec({command!r}.split(), user=0)
    assert done.exit_code == 0, done.stderr
open("seen.tar", "wb").write(done.stdout_bytes)
"""


def described(path):
    """All that tar says of each path. Folders' times aside: a mount point moves them."""
    found = {}
    with tarfile.open(path) as archive:
        for each in archive:
            content = archive.extractfile(each).read() if each.isreg() else b""
            attributes = {k: v for k, v in each.pax_headers.items() if "xattr" in k}
            found[each.name] = {
                "kind": each.type,
                "mode": each.mode,
                "owner": (each.uid, each.gid),
                "link": each.linkname,
                "content": hashlib.sha256(content).hexdigest(),
                "time": None if each.isdir() else int(each.mtime),
                "attributes": attributes,
            }
    return found


def by_umoci(layout, tops):
    bundle = layout.with_name("bundle")
    subprocess.run(["umoci", "unpack", "--image", f"{layout}:latest", bundle], check=True)
    tar = layout.with_name("umoci.tar")
    subprocess.run([*TAR.split(), "-f", tar, "-C", bundle / "rootfs", *tops], check=True)
    return described(tar)


def by_tightbox(caller, image, tops):
    caller.task(f"sandbox: {{image: '{image}', limits: {{output: 1GiB}}}}")
    caller.python(LIST.format(command=f"{TAR} -C / {' '.join(tops)}"))
    return described(caller.folder / "seen.tar")


def written():
    note = {"SCHILY.xattr.user.note": "kept"}
    return [
        {
            "opt/app": folder(uid=33, gid=34, mode=0o2750, pax_headers=note),
            "opt/app/a": file("a", uid=33, gid=34, mode=0o640, mtime=10**9, pax_headers=note),
            "opt/app/b": hard_link("opt/app/a"),
            "opt/app/su": file("s", uid=5, gid=6, mode=0o6755),
            "opt/app/su-too": hard_link("opt/app/su"),
            "opt/closed": folder(mode=0),
            "opt/closed/file": file("c", mode=0),
            "opt/pipe": file(type=tarfile.FIFOTYPE, uid=7),
            "opt/with space, comma: é 漢": "names",
            "opt/not-text-\udcff": "bytes",
            f"opt/{'long-' * 40}": symlink("far/" * 100, uid=9),
            "opt/zeros": bytes(3 * 2**20) + b"end",
            "opt/empty": "",
            "bin/through-a-link": "#!/bin/sh\n",
            "tmp/left": "behind",
            "usr/share/.wh.zoneinfo": "",
            "var/lib/apt/.wh..wh..opq": "",
        },
        {
            "opt/app/c": hard_link("opt/app/a"),
            "opt/closed/more": "in an implied folder",
            "opt/empty": folder(),
            "opt/empty/now-a-folder": "x",
            "usr/share/zoneinfo/new": "alone",
            "var/cache": symlink("/opt"),
            "var/cache/moved": "through a new link",
        },
    ]


def drawn(seed, count):
    """Layers that change a few names in every way. Each folder comes before what is in it."""
    chance, names = random.Random(seed), "abc"
    for _ in range(count):
        members = {"srv": folder()}
        waiting = [f"srv/{seed}-{top}" for top in range(25)]
        while waiting:
            path = waiting.pop()
            parent, _, name = path.rpartition("/")
            owner = {"uid": chance.choice((0, 0, 12)), "gid": chance.choice((0, 13))}
            owner["mtime"] = chance.randrange(10**9)
            kind = chance.choice(["folder"] * 4 + ["file", "file", "link", "gone", "same", None])
            others = [p for p, e in members.items() if e and "type" not in e.fields]
            if kind == "folder" and path.count("/") < 4:
                members[path] = folder(mode=chance.choice((0o755, 0o700, 0o1777)), **owner)
                if chance.random() < 0.2:
                    members[f"{path}/.wh..wh..opq"] = ""
                waiting += (f"{path}/{each}" for each in names)
            elif kind == "file":
                mode = chance.choice((0o644, 0o600, 0o755, 0o4755))
                members[path] = file(chance.randbytes(9), mode=mode, **owner)
            elif kind == "link":
                members[path] = symlink(chance.choice(("a", "../b", "/etc")), **owner)
            elif kind == "gone":
                members[f"{parent}/.wh.{name}"] = ""
            elif kind == "same" and others:
                members[path] = hard_link(chance.choice(others))
        yield members


@pytest.fixture(scope="module")
def sample(scratch):
    """The image's name, and umoci's answer."""
    layers = [base_tar().read_bytes(), *map(layer, [*written(), *drawn(1, 6), *drawn(2, 6)])]
    (place := scratch / "cache" / "umoci").mkdir()
    image = write_layout(place / "layout", layers, compression="gzip")
    tops = ["bin", "etc", "home", "opt", "root", "srv", "tmp", "usr", "var"]
    return image, tops, by_umoci(place / "layout", tops)


def compare(caller, sample, *, has_owners=True):
    image, tops, expected = sample
    seen = by_tightbox(caller, image, tops)
    assert sum(name.startswith("srv/") for name in expected) > 200
    wrong = {
        name: (seen.get(name), facts)
        for name, facts in expected.items()
        if not name.startswith(OWN)
        and seen.get(name) != facts | ({} if has_owners else {"owner": (0, 0)})
    }
    assert not wrong, json.dumps(list(wrong.items())[:8], default=repr)
    added = {name for name in seen if name not in expected}
    own = ("etc/", "root/.pki", "usr/local/share/ca-certificates/")
    assert {name for name in added if not name.startswith(own)} == set()


def test_as_root_and_with_one_id(caller, sample):
    compare(caller, sample, has_owners=caller.uid == 0)


def test_with_subordinate_ids(subordinate, sample):
    compare(subordinate, sample)


def test_a_hundred_and_twenty_layers_can_all_hold_the_workspace(boxes, tmp_path):
    place = "usr/src/a-project-with-a-rather-long-name/and-a-folder"
    layers = [busybox(), *(layer({f"{place}/{number}": "x"}) for number in range(119))]
    image = write_layout(tmp_path / "image", layers, WorkingDir=f"/{place}")
    with boxes.new(f"sandbox: {{image: '{image}'}}") as box:
        assert output(box, "pwd; ls | wc -l").split() == [f"/{place}", "119"]
