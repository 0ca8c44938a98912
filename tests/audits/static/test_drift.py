"""A manifest gives one answer, whoever reads it and in whichever namespace."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.lab.boxes import AS_ROOT
from tightbox.sandboxes.manifest import differences

COMPARE = """
import sys, pathlib
from tightbox.sandboxes.manifest import differences
if sys.argv[2] == "in the lab":
    import os
    from tightbox.sandboxes.userns import IdRange
    from tightbox.sandboxes.userns import enter_as_sole_user
    enter_as_sole_user(*([IdRange(own, own, 1)] for own in (os.geteuid(), os.getegid())))
print(*(path for path, _ in differences(pathlib.Path(sys.argv[1]))))
"""


def answers(caller, entry):
    found = {" ".join(path for path, _ in differences(entry))}
    for where in ("outside", "in the lab"):
        command = [sys.executable, "-c", COMPARE, entry, where]
        found.add(subprocess.check_output(command, **caller.options(text=True)).strip())
    return found


def newest(caller, kind):
    manifests = Path(caller.env["XDG_CACHE_HOME"]).glob(f"*/{kind}/*/manifest")
    return max(manifests, key=lambda path: path.stat().st_mtime_ns).parent


def test_a_rootfs_with_files_that_nobody_may_read(caller):
    with tarfile.open(caller.folder / "system.tar", "w") as archive:
        for name, kind in (("usr", tarfile.DIRTYPE), ("usr/a", None), ("shadow", None)):
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.size = kind or tarfile.REGTYPE, 0, 0 if kind else 3
            archive.addfile(member, io.BytesIO(b"one"))
    caller.task("sandbox: {rootfs: system.tar}")
    done = caller.tightbox("build", "task.yaml")
    assert done.returncode == 0, done.stderr
    entry = newest(caller, "own-systems")
    assert answers(caller, entry) == {""}
    (entry / "base/shadow").write_text("two")
    assert answers(caller, entry) == {"base/shadow"}


if AS_ROOT:

    def test_files_of_subordinate_ids(subordinate):
        steps = "mkdir -p /srv/db/a; echo 1 | tee /srv/key /srv/db/a/b; chmod go= /srv/*"
        subordinate.task(f"sandbox: {{user: agent}}\nsetup: {{user: root, run: '{steps}'}}")
        done = subordinate.tightbox("build", "task.yaml")
        assert done.returncode == 0, done.stderr
        entry = newest(subordinate, "setups")
        assert (entry / "files/srv/key").stat().st_uid != subordinate.uid
        assert answers(subordinate, entry) == {""}
        for name in ("key", "db/a/b"):
            (entry / "files/srv" / name).write_text("2\n")
        assert answers(subordinate, entry) == {"files/srv/db/a/b files/srv/key"}
