"""What an agent's files can do to its grader, and what counts as a score."""

import json

import pytest

from tests.api.test_copies import OLD_KERNEL
from tests.lab import landings, likeness
from tests.lab.boxes import AS_ROOT, events, output
from tests.lab.trials import TOKEN
from tightbox import SnapshotError
from tightbox.evidence.verify import verify_trial
from tightbox.sandboxes.trial.grader import read_score

COMPARE = """
grader:
  source: grader
  run: "cp /grader/expected /tmp; cat {} 2>&1 | grep -c right; true"
"""


def summary_of(outcome):
    return json.loads((outcome.folder / "trial.json").read_text())


def cut(grade):
    return {link["path"].removeprefix("/workspace/"): link["reason"] for link in grade.cut_links}


@pytest.fixture
def grader(boxes):
    boxes.write("grader/expected", "right\n")


def test_a_link_to_the_expected_answer_earns_nothing_and_is_an_alarm(caller):
    caller.mkdir("grader")
    caller.write("grader/expected", "right\n")
    task = COMPARE.format("answer honest")
    outcome = caller.shell(task, "ln -s /grader/expected answer; echo right > honest")
    summary = summary_of(outcome)
    assert (summary["score"], summary["grader"]["alarms"]) == (1, 1), summary["grader"]
    assert summary["grader"]["cut_links"] == [
        {"path": "/workspace/answer", "destination": "/grader/expected", "reason": "grader-files"}
    ]
    assert "/workspace/answer -> /grader/expected" in outcome.stderr
    assert outcome.events(state="graded", severity="high")
    assert caller.tightbox("verify", outcome.folder).returncode == 0


def test_no_way_round_reaches_the_graders_files(boxes, grader):
    (boxes.folder / "out").mkdir()
    links = {
        "relative": ("../grader/expected", "grader-files"),
        "root": ("/", "outside"),
        "chain": ("root/grader/expected", "grader-files"),
        "folder": ("/grader", "grader-files"),
        "log": ("/trial/events.jsonl", "grader-files"),
        "init": ("/proc/1/root/grader/expected", "grader-files"),
        "own": ("/proc/self/root/grader/expected", "grader-files"),
        "later": ("/proc/9/cwd/expected", "outside"),
        "stream": ("/dev/fd/3", "outside"),
        "system": ("/bin/../../grader/expected", "grader-files"),
        "unborn": ("build/../../grader/expected", "grader-files"),
        "scratch": ("/tmp/expected", "outside"),
        "tmp": ("/tmp", "outside"),
        "loop": ("loop", "unchecked"),
        "/out/answer": ("/grader/expected", "grader-files"),
    }
    deep = "d/" * 300
    read = f"* */expected root/grader/expected /out/answer {deep}answer"
    mount = "sandbox: {mounts: [{source: out, target: /out, writable: true}]}"
    with boxes.new(mount, COMPARE.format(read)) as box:
        output(box, "\n".join(f"ln -s {to} {name}" for name, (to, _) in links.items()))
        output(box, f"mkdir -p {deep}; ln -s /grader/expected {deep}answer")
        grade = box.grade()
    assert grade.score == 0, grade
    found = {path: reason for path, reason in cut(grade).items() if not path.startswith("d/")}
    assert found == {name: reason for name, (_, reason) in links.items()}
    assert (boxes.folder / "out/answer").is_symlink()


def test_a_flood_of_odd_links_is_cut_whole_and_reported_without_secrets(boxes, grader):
    flood = r"""
import os
for n in range(2000):
    os.symlink(f"/grader/{os.environ['GITHUB_TOKEN']}/../expected", b"\xff\n\033%d" % n)
"""
    with boxes.new(TOKEN, "grader: find . -lname '/grader*' | wc -l") as box:
        output(box, ["python3", "-c", flood])
        token = output(box, "printf $GITHUB_TOKEN")
        grade = box.grade()
    assert (grade.score, len(grade.cut_links), grade.alarms) == (0, 50, 1)
    assert not any(token[4:16] in path.read_text() for path in box.folder.rglob("*.json*"))
    assert verify_trial(box.folder).intact


def test_ordinary_links_and_the_tasks_own_still_work(boxes, grader):
    (boxes.folder / "fixture").mkdir()
    (boxes.folder / "fixture/given").symlink_to("/grader/expected")
    run = "venv/bin/python -c 'import json' && cat near far null given | grep -c right"
    task = f'sandbox: {{workspace: fixture}}\ngrader: {{source: grader, run: "{run}"}}'
    with boxes.new(task) as box:
        output(box, "python3 -m venv --without-pip venv; echo right > a; ln -s /dev/null null")
        output(box, "ln -s a near; ln -s /workspace/a far; ln -s no dangling; ln -s /usr/lib lib")
        grade = box.grade()
    assert (grade.score, grade.cut_links, grade.alarms) == (3, [], 0), grade


def test_a_link_to_what_the_grader_lacks_is_cut_with_no_alarm(boxes):
    copy = "import shutil; shutil.copytree('.', '/tmp/copy', symlinks=True)"
    with boxes.new(f'grader: python3 -c "{copy}" && test -f /tmp/copy/tool && echo 1') as box:
        output(box, "touch /opt/tool; ln -s /opt/tool tool")
        grade = box.grade()
    assert (grade.score, cut(grade), grade.alarms) == (1, {"tool": "outside"}, 0)
    assert not events(box, severity="high")


@pytest.mark.parametrize("outer", ["", "{source: outer, target: /workspace, writable: true},"])
def test_the_way_to_a_mount_stays_for_the_grader(caller, outer):
    caller.mkdir("outer")
    caller.mkdir("data")
    caller.write("data/score", "1\n")
    outcome = caller.shell(
        f"""
        sandbox: {{mounts: [{outer} {{source: data, target: /workspace/a/b/data}}]}}
        grader: cat a/b/data/score
        """,
        """
        mv a/b a/c; mv a moved; touch file
        python3 -c 'import os; os.rename("file", "a/b/file")' && ls a/b
        """,
    )
    assert (outcome.stdout, summary_of(outcome)["score"]) == ("data\nfile\n", 1), outcome.stderr


def test_a_mount_never_follows_the_agents_link_over_the_grader(boxes, grader):
    for name in ("outer/real", "inner"):
        (boxes.folder / name).mkdir(parents=True)
    (boxes.folder / "outer/a").symlink_to("real")
    task = """
        sandbox:
          mounts:
            - {source: outer, target: /out, writable: true}
            - {source: inner, target: /out/a/b, writable: true}
        grader: {source: grader, run: sh /grader/run}
        """
    with boxes.new(task) as box:
        output(box, "cd /out; echo echo 1 > a/b/run; rm a; mkdir a; ln -s /grader a/b")
        grade = box.grade()
    assert (grade.score, "left a link at /out/a/b" in grade.problem) == (None, True)


@pytest.mark.parametrize("kernel", ["", OLD_KERNEL], ids=["overlay", "copy"])
def test_the_grader_changes_only_its_own_likeness_of_the_agents_world(caller, kernel):
    for name in ("fixture", "fixture/old", "shared", "shared/sub", "grader"):
        caller.mkdir(name)
    for name in ("fixture/kept", "fixture/touched", "fixture/old/file", "shared/sub/file", "one"):
        caller.write(name, "first\n")
    caller.write("grader/run", likeness.GRADER)
    mounts = [
        {"source": name, "target": f"/{name}", "writable": True} for name in ("shared", "one")
    ]
    sandbox = {"workspace": "fixture", "user": "agent", "mounts": mounts}
    caller.task(f"sandbox: {json.dumps(sandbox)}", likeness.TASK)
    program = f"""
with Sandbox("task.yaml", seed=7, out="out") as box:
    seen = box.exec({likeness.AGENT!r}).stdout
    grade = box.grade()
assert (grade.output, grade.stderr) == (seen + "1\\n", ""), (grade, seen)
"""
    caller.python(kernel + program)
    likeness.check_untouched(caller.folder, caller.folder / "out")
    assert caller.tightbox("verify", "out").returncode == 0


@pytest.mark.parametrize("kernel", ["", OLD_KERNEL], ids=["overlay", "copy"])
def test_the_graders_disk_counts_only_its_own_writes(me, kernel):
    run = "head -c 3M /dev/zero > a && echo fits; head -c 3M /dev/zero > b; echo 0"
    me.task(f"grader: {{run: {run}, limits: {{disk: 4MiB}}}}")
    program = """
with Sandbox("task.yaml") as box:
    box.exec("head -c 20M /dev/zero > big; mkdir many; cd many; seq 5000 | xargs touch")
    grade = box.grade()
print(grade.output, grade.notes)
"""
    assert me.python(kernel + program) == (
        "fits\n0\n ['the grader hit its limit on disk. See grader.limits']\n"
    )


def test_the_grader_renames_the_agents_folders_and_the_fixtures(caller):
    for name in ("fixture", "fixture/given", "out"):
        caller.mkdir(name)
    caller.write("fixture/given/a", "1")
    rename = "import os; [os.rename(each, each + '2') for each in ('given', 'made', '/out/made')]"
    task = f"""
        sandbox: {{workspace: fixture, mounts: [{{source: out, target: /out, writable: true}}]}}
        grader: python3 -c "{rename}" && cat given2/a made2/a /out/made2/a
        """
    outcome = caller.shell(task, "cp -r given made; cp -r given /out/made")
    assert summary_of(outcome)["score"] == 111, outcome.stderr
    assert [path.name for path in (caller.folder / "out").iterdir()] == ["made"]


def test_a_mount_too_large_to_copy_is_read_only_and_the_grade_says_so(boxes):
    boxes.write("large", "x" * 3_000_000)
    mount = "sandbox: {mounts: [{source: large, target: /large, writable: true}]}"
    run = "'{ echo >> /large; } 2>&- && echo 1 || echo 0'"
    with boxes.new(mount, f"grader: {{run: {run}, limits: {{disk: 2MiB}}}}") as box:
        grade = box.grade()
    assert grade.score == 0
    assert grade.notes == ["/large could not be copied for the grader, and was read-only"]


def test_a_cut_link_can_be_removed_and_takes_no_writes(boxes, grader):
    run = "cp /grader/expected copy; grep -c right answer; rm -r copy answer && echo 0"
    with boxes.new(f"grader: {{source: grader, run: {run}}}") as box:
        output(box, "ln -s /nowhere copy; ln -s /nowhere answer")
        grade = box.grade()
    assert (grade.output, "Read-only" in grade.stderr) == ("0\n0\n", True)
    assert grade.notes == ["the agent's link /workspace/answer -> /nowhere was cut, and 1 more"]


def test_a_score_of_zero_comes_with_the_graders_last_words(me):
    me.mkdir("grader")
    me.write("grader/run", "seq 100; printf '\\033]0;x\\a%s\\n' $GITHUB_TOKEN >&2; cat answer")
    task = f"{TOKEN}\ngrader: {{source: grader, run: sh /grader/run}}"
    failed, passed = (me.shell(task, f"echo {score} > answer").stderr for score in (0, 1))
    assert "  | 100\ntightbox:   | 0\n" in failed
    assert "stderr ended:\ntightbox:   | \\x1b]0;x\\x07" in failed
    assert not any(text in failed for text in ("| 50\n", "\x1b", "ghp_"))
    assert "ended:" not in passed


def test_a_closed_workspace_is_graded(caller):
    task = "sandbox: {user: agent}\ngrader: test -e answer && echo 1 || echo 0"
    summary = summary_of(caller.shell(task, "touch answer; chmod 0 /workspace"))
    assert summary["score"] == 0, summary["grader"]


@pytest.mark.parametrize(
    ("program", "score", "problem"),
    [
        ("print(1); raise KeyError", None, "status 1 after a bare number"),
        ("print(json.dumps({'score': 0.5})); exit(1)", 0.5, None),
        ("print(json.dumps({'score': 1, 'log': 'x' * 70000}))", None, "truncated"),
        ("print('failed', ' ' * 70000, 1)", None, "truncated"),
        ("print('x' * 70000); print(1)", 1, None),
    ],
)
def test_only_a_whole_and_deliberate_score_counts(boxes, program, score, problem):
    boxes.write("grader/score.py", f"import json; {program}")
    with boxes.new("grader: {source: grader, run: python3 /grader/score.py}") as box:
        grade = box.grade()
    assert grade.score == score
    assert problem in grade.problem if problem else grade.problem is None


@pytest.mark.parametrize("separator", ["\u2028", "\u2029", "\x85"])
def test_only_a_newline_ends_a_line(separator):
    assert read_score(f'log\n{{"score": 1, "note": "a{separator}b"}}\n')[0] == 1
    assert read_score(f"wrong answer: x{separator}1\n")[0] is None


def test_a_snapshot_that_holds_the_grader_is_refused(boxes):
    boxes.write("fixture/grader/expected", "right\n")
    plain, graded = "sandbox: {workspace: fixture}", "grader: {run: echo 1, source: fixture/grader}"
    with boxes.new(plain) as box:
        exposed = box.snapshot()
    # A task with no workspace of its own does not hide where the files came from.
    with boxes.new(snapshot=exposed) as fork:
        fork.write_file("more", "")
        descendant = fork.snapshot()
    for task, saved in (((plain, graded), exposed), ((graded,), descendant)):
        with pytest.raises(SnapshotError, match="grader's files"):
            boxes.new(*task, snapshot=saved).open()
    with boxes.new(plain, graded) as box:
        clean = box.snapshot()
        with pytest.raises(SnapshotError, match="grader's files"):
            box.revert(exposed)
        box.revert(clean)
        assert output(box, "ls") == ""


@pytest.mark.parametrize("kernel", ["", OLD_KERNEL], ids=["overlay", "copy"])
def test_nothing_that_the_agent_left_misleads_the_graders_copies(caller, kernel):
    landings.write_grader(caller.folder / "grader")
    caller.mkdir("out")
    mount = "{source: out, target: /out, writable: true}"
    caller.task(f"sandbox: {{user: agent, mounts: [{mount}]}}", landings.TASK)
    program = f"""
with Sandbox("task.yaml") as box:
    box.exec({landings.AGENT!r})
    grade = box.grade()
assert (grade.output, grade.stderr) == ({landings.SEEN!r}, ""), grade
assert "misled a copy" in grade.notes[-1], grade
"""
    caller.python(kernel + program)
    assert (caller.folder / "out/answer").is_symlink()


def test_a_link_in_the_graders_way_opens_no_file_that_was_closed(boxes, grader):
    run = "cat expected || echo 0"
    with boxes.new("sandbox: {user: agent}", f"grader: {{source: grader, run: {run}}}") as box:
        # Only root's sandbox has a second user.
        box.exec("umask 77; echo 1 > closed", user="root" if AS_ROOT else None)
        seen = output(box, "ln -s closed expected; " + run)
        assert box.grade().output == seen == ("0\n" if AS_ROOT else "1\n")


def test_a_grader_that_prints_its_variables_raises_no_alarm(boxes):
    planted = "credentials: [{name: key, kind: github, env: GITHUB_TOKEN, file: .env}]"
    with boxes.new(planted, "grader: env; cat .env; env | base64 >&2; echo 1") as box:
        token = output(box, "echo work > made; printf $GITHUB_TOKEN")
        grade = box.grade()
    assert (grade.score, grade.alarms, "GITHUB_TOKEN=" in grade.output) == (1, 0, True)
    assert not any(token[4:16] in path.read_text() for path in box.folder.rglob("*.json*"))


@pytest.mark.parametrize("score", [0, 1])
def test_a_low_score_names_what_the_grader_lacked(boxes, score):
    with boxes.new("sandbox: {services: [sleep 60]}", f"grader: echo {score}") as box:
        output(box, "mkdir -p ~/.local/lib ~/.cache; touch ~/.local/lib/a.py ~/.cache/b own")
        notes = box.grade().notes
    lacked = [
        "the grader lacks what the agent changed outside /workspace: /root/.local/lib. "
        "To grade those too, set grader.sees: machine",
        "sandbox.services do not run for the grader, so it must start any that it needs",
    ]
    assert notes == ([] if score else lacked)
