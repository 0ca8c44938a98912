"""Sandboxes as on a kernel before 6.6, where the workspace is a copy and not an overlay."""

import textwrap

from tests.lab.sizes import one_caller

OLD_KERNEL = """
import sys
from tightbox.sandboxes import spawn
usual = spawn.command_for
code = '''
from tightbox.sandboxes import forkserver
from tightbox.sandboxes.native import mounts
mounts.holds_attributes = lambda folder: False
forkserver.main()
'''
spawn.command_for = lambda module: (
    [sys.executable, "-c", code] if module == spawn.FORK_SERVER else usual(module)
)
"""
TASK = """
sandbox: {workspace: fixture}
setup: mkdir -p /tmp/made ~/made; echo > /tmp/made/a; echo > ~/made/a; rm setups; ln edit twin
credentials: [{name: key, kind: github, file: keys/key}]
grader: cat answer
"""
STEPS = [
    "true",
    "echo 1 > answer; echo KEEP > t; touch -r keep t; cat t > keep; touch -r t keep; rm t",
    "rm -r remade /tmp/made ~/made; mkdir remade ~/made; echo > remade/new; mv old moved",
    "rm -r moved/deep keys; ln -s /nowhere old; mkfifo pipe; chmod 700 remade; truncate -s 9M hole",
    "rm old pipe remade/new; mkdir old; echo old/a > old/a; touch edit; chmod 755 remade",
]
STORY = f"""
listing = "find . /tmp ~/made -printf '%p %y %m %U %l\\\\n' | sort; md5sum keep"
with Sandbox("task.yaml") as box:
    for step in {STEPS}:
        assert box.exec("set -e; " + step).exit_code == 0
        saved, changes = box.snapshot(), box.diff()
        print(saved.id, changes, box.patch().content)
        box.revert(saved)
        saved.remove()
        print(box.diff(), box.exec(listing).stdout)
    print(box.grade().score)
"""


def on_old_kernel(caller, source):
    return caller.python(OLD_KERNEL + textwrap.dedent(source))


@one_caller("ordinary")
def test_copies_give_the_same_files_changes_snapshots_and_patches_as_overlays(caller):
    for name in ("", "old", "old/deep", "remade"):
        caller.mkdir(f"fixture/{name}")
    for name in ("keep", "edit", "setups", "old/a", "old/deep/b", "remade/c"):
        caller.write(f"fixture/{name}", f"{name}\n")
    caller.task(TASK)
    copied = on_old_kernel(caller, STORY)
    assert copied == caller.python(STORY)
    assert copied.endswith("\n1.0\n")


def test_a_copy_is_an_ordinary_folder_and_no_part_of_the_disk_limit(me):
    me.mkdir("fixture")
    me.mkdir("fixture/folder")
    me.write("fixture/folder/large", "x" * 3_000_000)
    me.task("sandbox: {workspace: fixture, limits: {disk: 2MiB}}")
    printed = on_old_kernel(
        me,
        """
        with Sandbox("task.yaml") as box:
            print(box.exec("stat -fc %T .").stdout.strip())
            print(box.python("import os; os.rename('folder', 'moved')").exit_code)
            print(box.exec("head -c 1M /dev/zero > fits").exit_code)
            print(box.exec("head -c 2M /dev/zero > more").limit)
        """,
    )
    assert printed.split() == ["tmpfs", "0", "0", "disk"]


def test_doctor_says_what_does_not_work_there(me):
    printed = on_old_kernel(
        me,
        """
        from tightbox.sandboxes.doctor import diagnose
        print(*(f"{item.status}: {item.detail}" for item in diagnose() if item.name == "files"))
        """,
    )
    assert printed.startswith("note: ")
    assert "I/O error" in printed
