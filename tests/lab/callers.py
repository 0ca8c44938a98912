"""People who run the `tightbox` command: root, and an ordinary user."""

import os
import re
import stat
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from tests.lab.trials import Outcome, task_text
from tightbox.system import syscalls

PROJECT = Path(__file__).resolve().parents[2]
CALLER_KINDS = ("root", "ordinary") if os.geteuid() == 0 else ("ordinary",)
# An id with no account: the suite adds none.
ORDINARY_ID = 54321
# On a busy machine any build may be long enough to report its progress.
_PROGRESS = re.compile(r"(?m)^tightbox: .*: (at work for|.*% after|done in) \d+ s\n")


def open_interpreter_to_other_users():
    """In the lab's own mount namespace, uncover what lies in a folder that only root can enter."""
    if os.geteuid() != 0:
        return
    needed = sorted({Path(each).resolve() for each in (sys.base_prefix, sys.prefix, PROJECT)})
    trees = {path: syscalls.open_tree(str(path)) for path in needed}
    for path, tree in trees.items():
        closed = [each for each in path.parents if not each.stat().st_mode & stat.S_IXOTH]
        if closed:
            syscalls.mount("tmpfs", str(closed[-1]), "tmpfs", 0, "mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            syscalls.move_mount(tree, str(path))
        os.close(tree)
    os.chdir(os.getcwd())


class Caller:
    def __init__(self, kind, scratch):
        self.switches = kind == "ordinary" and os.geteuid() == 0
        self.uid = ORDINARY_ID if self.switches else os.geteuid()
        self.program = str(Path(sys.executable).with_name("tightbox"))
        self.home = self._own(scratch / f"home-{kind}")
        self.folder = self._own(Path(tempfile.mkdtemp(dir=scratch)))
        self.env = {"HOME": str(self.home), "PATH": os.defpath, "LANG": "C.UTF-8"}
        self.env["XDG_CACHE_HOME"] = str(self._own(scratch / "cache" / kind))
        self.env["TIGHTBOX_STORAGE"] = str(self._own(scratch / f"disk-{kind}"))
        self._trials = 0

    def _own(self, path):
        path.mkdir(exist_ok=True)
        if self.switches:
            os.chown(path, self.uid, self.uid)
        return path

    def mkdir(self, name):
        return self._own(self.folder / name)

    def write(self, name, text):
        path = self.folder / name
        path.write_text(text)
        if self.switches:
            os.chown(path, self.uid, self.uid)
        return path

    def task(self, *parts):
        return self.write("task.yaml", task_text(*parts))

    def options(self, **more):
        who = {"user": self.uid, "group": self.uid, "extra_groups": []} if self.switches else {}
        return {"cwd": self.folder, "env": self.env, **who, **more}

    def tightbox(self, *arguments, stdin=""):
        options = self.options(input=stdin, capture_output=True, text=True, timeout=150)
        done = subprocess.run([self.program, *map(str, arguments)], check=False, **options)
        done.stderr = _PROGRESS.sub("", done.stderr)
        return done

    def python(self, source):
        """Run a program that uses the API, and return what it prints."""
        script = self.write("program.py", "from tightbox import *\n" + textwrap.dedent(source))
        options = self.options(capture_output=True, text=True, timeout=150)
        done = subprocess.run([sys.executable, script], check=False, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run(self, task, *argv, stdin=""):
        out = self.new_out()
        done = self.tightbox("run", self.task(task), "--out", out, "--", *argv, stdin=stdin)
        return Outcome(done.returncode, done.stdout, done.stderr, out)

    def shell(self, task, script):
        return self.run(task, "bash", "-c", textwrap.dedent(script))

    def start(self, task, *argv, **options):
        """A `tightbox run` that is still going. Its trial's folder is its `out`."""
        out = self.new_out()
        process = self.spawn("run", self.task(task), "--out", out, "--", *argv, **options)
        process.out = out
        return process

    def spawn(self, *arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [self.program, *map(str, arguments)]
        return subprocess.Popen(command, **self.options(text=True, **(pipes | options)))

    def new_out(self):
        self._trials += 1
        return self.folder / f"trial-{self._trials}"


def next_message(stderr):
    return next((line for line in stderr if not _PROGRESS.match(line)), "")


def live_processes():
    """Every process of the lab that is not a zombie: its parent and its command line."""
    found = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
            command = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
        except OSError:
            continue
        if state != "Z":
            found[int(pid)] = (int(parent), command)
    return found


def child_named(parent, text):
    (pid,) = [pid for pid, (up, name) in live_processes().items() if up == parent and text in name]
    return pid


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return result
