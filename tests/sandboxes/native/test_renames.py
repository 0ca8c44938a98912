"""Folders that a sandbox started with can be renamed, and a refused namespace is noticed."""

import json
import textwrap

import pytest

from tests.lab.boxes import AS_ROOT, Boxes, changes, events, output

FIXTURE = "sandbox: {workspace: ./fixture}\n"
PRELUDE = """
import ctypes, errno, os, signal, subprocess, threading, time
libc = ctypes.CDLL(None, use_errno=True)

def renameat2(old, new, flags):
    failed = libc.renameat2(-100, old.encode(), -100, new.encode(), flags)
    return errno.errorcode[ctypes.get_errno()] if failed else "ok"

def describe(top):
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (folder, *(f"{folder}/{name}" for name in files)):
            s = os.lstat(path)
            names = os.listxattr(path, follow_symlinks=False)
            found[path[len(top):]] = s.st_mode, s.st_uid, s.st_gid, s.st_mtime_ns, names
    return found
"""


def python(box, code, **options):
    return output(box, ["python3", "-c", PRELUDE + textwrap.dedent(code)], **options).split()


def fill(boxes, *folders):
    for folder in folders:
        boxes.write(f"fixture/{folder}/file", folder)
        boxes.write(f"fixture/{folder}/inner/deep", "deep")


def make_large(boxes):
    """A small workspace is copied, and PID 1 has no part in its renames."""
    boxes.write("fixture/large", "x" * 5 * 2**20)


@pytest.fixture(scope="module")
def box(tmp_path_factory, lab_authority):
    """Each test has folders of its own."""
    boxes = Boxes(tmp_path_factory.mktemp("renames"))
    fill(boxes, *"abcdefghijkl", "kept", "busy", "closed/docs")
    for number in range(300):
        boxes.write(f"fixture/busy/{number}", "0\n")
    (boxes.folder / "fixture/kept/link").symlink_to("file")
    (boxes.folder / "fixture/kept/inner").chmod(0o555)
    (boxes.folder / "fixture/k/empty").mkdir()
    with boxes.new(FIXTURE) as shared:
        yield shared


def test_every_way_to_name_a_folder(box):
    code = """
        os.rename("a", "a2")
        os.rename("/workspace/b/", "/tmp/../workspace/b2/")
        os.rename("inner", "moved", src_dir_fd=os.open("c", 0), dst_dir_fd=os.open("d", 0))
        os.rename(f"/proc/self/fd/{os.open('e', 0)}/inner", "e2")
        os.rename("l", "k/empty")
        print(renameat2("f", "g", 2), renameat2("h/file", "i", 2), renameat2("j", "j2", 1))
        print(renameat2("k", "a2", 1), renameat2("k", "a2", 0), renameat2("k", "/tmp/k", 0))
        for name in "a2/file b2/file d/moved/deep e2/deep f/file g/file h/file/file i".split():
            print(open(name).read())
    """
    expected = "ok ok ok EEXIST ENOTEMPTY EXDEV a b deep deep g f i h"
    assert python(box, code) == expected.split()


def test_a_renamed_folder_is_as_it_was(box):
    code = """
        os.setxattr("kept", "user.note", b"1")
        os.chmod("kept", 0o2750)
        log = open("kept/file", "a", buffering=1)
        before = describe("kept")
        os.rename("kept", "kept2")
        assert describe("kept2") == before, (before, describe("kept2"))
        log.write("+more\\n")
        print(os.path.exists("kept"), open("kept2/link").read())
    """
    assert python(box, code) == ["False", "kept+more"]


def test_a_folder_of_the_hosts_is_given_up_at_its_first_file(box):
    code = """
        free = os.statvfs(".").f_ffree
        print(renameat2("/usr/share", "/usr/other", 0), free - os.statvfs(".").f_ffree < 100)
    """
    assert python(box, code) == ["EXDEV", "True"]


def test_writers_lose_nothing(box):
    code = """
        def write(path_of, written):
            try:
                while True:
                    with open(path_of(len(written)), "a") as file:
                        file.write("1\\n")
                    written.append(1)
            except FileNotFoundError:
                pass
        written = []
        names = (lambda n: f"busy/{n % 300}", lambda n: f"busy/new{n % 5000}")
        threads = [threading.Thread(target=write, args=(each, written)) for each in names]
        for thread in threads:
            thread.start()
        while len(written) < 50:
            time.sleep(0.001)
        os.rename("busy", "quiet")
        for thread in threads:
            thread.join()
        lines = subprocess.getoutput("cat quiet/[0-9]* quiet/new*").split()
        print(lines.count("0"), lines.count("1") - len(written), os.path.exists("busy"))
    """
    assert python(box, code) == ["300", "0", "False"]


if AS_ROOT:

    def test_another_user_gains_no_right(box):
        code = "print(renameat2('closed/docs', 'closed/manual', 0))"
        assert python(box, code, user="1234") == ["EACCES"]
        output(box, "chmod 777 closed; chmod 700 closed/docs/inner")
        assert python(box, code, user="1234") == ["ok"]
        assert output(box, "stat -c %u:%a closed/manual/inner") == "0:700\n"


@pytest.mark.parametrize("is_large", [False, True])
def test_diffs_snapshots_and_graders_follow_a_rename(boxes, is_large):
    fill(boxes, "docs", "same")
    if is_large:
        make_large(boxes)
    setup = "setup: mkdir -p /opt/made/a; echo 1 > /opt/made/one; ln /opt/made/one /opt/made/a/two"
    renames = "import os; os.rename('docs', 'a'); os.rename('same', 'b')"
    grader = json.dumps(f'python3 -c "{renames}" && cat a/inner/deep b/file | grep -c deepsame')
    with boxes.new(FIXTURE, setup, f"grader: {grader}") as box:
        python(box, "os.rename('same', 'x'); os.rename('x', 'same'); os.rename('docs', 'manual')")
        files = ("file", "inner/deep")
        expected = {f"/workspace/docs/{name}": "removed" for name in files}
        assert changes(box) == expected | {f"/workspace/manual/{name}": "added" for name in files}
        python(box, "os.rename('/opt/made', '/opt/moved')")
        assert output(box, "echo 2 >> /opt/moved/one; cat /opt/moved/a/two") == "1\n2\n"
        box.revert(box.snapshot())
        assert output(box, "ls -I large . /opt").split() == [
            ".:",
            "manual",
            "same",
            "/opt:",
            "moved",
        ]
        python(box, "os.rename('manual', 'docs'); os.rename('/opt/moved', '/opt/again')")
        assert not any(path.startswith("/workspace") for path in changes(box))
    assert box.score == 1


UNDER_A_TIMER = """
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
for _ in range(5000):
    os.replace("file", "file")
signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_renames_in_a_small_workspace_are_the_kernels_own(boxes):
    fill(boxes, "docs", "tests")
    boxes.write("fixture/file", "")
    check = 'assert os.getxattr("manual/file", "user.note") == b"1"; os.rename("tests", "checks")'
    boxes.write("fixture/grade.py", PRELUDE + UNDER_A_TIMER + check)
    with boxes.new(FIXTURE, "setup: mkdir made", "grader: python3 grade.py && echo 1") as box:
        python(box, UNDER_A_TIMER + "os.rename('made', 'kept')")
        code = """
            libc.prctl(4, 0)  # No longer dumpable.
            os.chdir("docs/inner")
            os.rename("/workspace/docs", "/workspace/manual")
            os.setxattr("../file", "user.note", b"1")
            print(os.getcwd(), open("deep").read())
        """
        assert python(box, code) == ["/workspace/manual/inner", "deep"]
    assert box.score == 1


def test_a_grader_renames_folders_of_a_workspace_too_large_to_copy(boxes):
    fill(boxes, "docs")
    boxes.write("fixture/grade.py", "import os; os.rename('docs', 'manual')")
    with boxes.new(FIXTURE, "grader: python3 grade.py && stat -f . | grep -c overlay") as box:
        output(box, "truncate -s 65M hole")
    assert box.score == 1


@pytest.mark.parametrize("room", ["bytes", "inodes"])
def test_a_full_disk_fails_the_rename_and_loses_nothing(boxes, room):
    for number in range(40):
        boxes.write(f"fixture/docs/{number}", "x" * (65536 if room == "bytes" else 0))
    make_large(boxes)
    code = """
        before, made = describe("docs"), 0
        try:
            while True:
                open(f"/tmp/{made}", "w").close()
                made += 1
        except OSError:
            pass
        answers = set()
        for _ in range(100):
            os.unlink(f"/tmp/{(made := made - 1)}")
            answers.add(answer := renameat2("docs", "manual", 0))
            assert set(os.listdir()) == {name := "manual" if answer == "ok" else "docs", "large"}
            assert describe(name) == before
            if answer == "ok":
                break
        # The overlay itself answers EXDEV when it has no room to mark a folder.
        print(*sorted(answers - {"EXDEV"}), os.statvfs(".").f_bfree > 200)
    """
    with boxes.new("sandbox: {workspace: ./fixture, limits: {disk: 1MiB}}") as box:
        assert python(box, code) == ["ENOSPC", *["ok"] * (room == "inodes"), "True"]


def test_a_kill_in_mid_move_leaves_every_file_in_place(boxes):
    for number in range(600):
        boxes.write(f"fixture/docs/{number % 30}/{number}", "")
    with boxes.new(FIXTURE) as box:
        code = """
            mover = subprocess.Popen(["mv", "docs", "manual"])
            while os.stat("docs/0").st_nlink != 1 and mover.poll() is None:
                pass
            mover.kill()
        """
        python(box, code)
        listed = output(box, "find . -type f | cut -d/ -f2 | uniq -c").split()
        assert listed in (["600", "docs"], ["600", "manual"])


def test_git_mv_and_a_refused_namespace_from_the_command_line(caller):
    (caller.folder / "fixture/docs").mkdir(parents=True)
    (caller.folder / "fixture/docs/page").write_text("text\n")
    caller.task(FIXTURE)
    script = "git init -q; git add .; git mv docs manual; cat manual/page; unshare -U true; true"
    done = caller.tightbox("run", "task.yaml", "--out", "out", "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (0, "text\n"), done.stderr
    assert "unshare was refused a namespace" in done.stderr
    assert "alarms: none" in done.stderr
    summary = json.loads((caller.folder / "out/trial.json").read_text())
    assert summary["refused_namespaces"] == ["unshare"]


def test_refused_namespaces_are_few_notices(boxes):
    with boxes.new() as box:
        output(box, "unshare --help; python3 -c 'import threading; threading.Thread().start()'")
        assert not events(box, type="namespace")
        assert box.exec("bwrap --unshare-all --bind / / true").exit_code
        assert box.exec("nsenter -t $$ -n true").exit_code
        output(box, "for n in $(seq 30); do ! (exec -a name$n unshare -m true); done")
        found = events(box, type="namespace", severity="notice")
    first = [(event["program"], event["call"]) for event in found[:3]]
    assert first == [("bwrap", "clone"), ("nsenter", "setns"), ("name1", "unshare")]
    assert len(found) == 8
