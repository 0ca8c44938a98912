"""What a trial leaves: artifacts, a patch, a grade and its summary."""

import json
import os
import subprocess
import sys

import pytest

from tests.lab.boxes import events, output
from tests.lab.callers import PROJECT
from tests.lab.sizes import SHORT_LIMIT
from tests.lab.trials import TOKEN, allowing
from tightbox import TaskError
from tightbox.evidence.verify import verify_trial
from tightbox.sandboxes.trial.grader import read_score


def kept(folder):
    top = folder / "artifacts"
    return sorted(str(path.relative_to(top)) for path in top.rglob("*") if not path.is_dir())


def withheld(summary):
    return {each["path"]: each["reason"] for each in summary["withheld_artifacts"]}


def evidence_text(folder):
    return b"".join(os.fsencode(p) + p.read_bytes() for p in folder.rglob("*") if p.is_file())


def test_only_listed_plain_files_leave(caller):
    secret = caller.write("secret", "host text")
    outcome = caller.shell(
        "artifacts: ['out/**', '*.txt', 'linked/*']",
        rf"""
        mkdir -p out/deep out/closed out/.git; echo a > out/deep/a; echo b > b.txt; echo c > other
        echo d > out/closed/d; chmod 4755 b.txt; chmod 0 out/closed/d out/closed
        ln -s {secret} out/link; ln -s {secret.parent} linked; ln -s /etc out/folder
        mkfifo out/pipe
        echo e > "out/$(printf '..\\x\n\033[2J\377')"; echo > out/.git/config
        mkdir -p out/$(printf 'd/%.0s' $(seq 300))
        """,
    )
    assert kept(outcome.folder) == ["b.txt", "out/..%5Cx%0A%1B[2J%FF", "out/closed/d", "out/deep/a"]
    assert (outcome.folder / "artifacts/b.txt").stat().st_mode & 0o7777 == 0o600
    reasons = withheld(json.loads((outcome.folder / "trial.json").read_text()))
    assert {reasons[f"out/{name}"] for name in ("link", "folder", "pipe")} == {"not-a-file"}
    assert set(reasons.values()) == {"not-a-file", "bad-name", "path-too-long"}
    assert b"host text" not in evidence_text(outcome.folder)
    assert caller.tightbox("verify", outcome.folder).returncode == 0
    (outcome.folder / "artifacts/b.txt").write_text("B\n")
    assert caller.tightbox("verify", outcome.folder).returncode == 1


def test_an_artifact_with_a_credential_is_withheld(boxes):
    with boxes.new(TOKEN, "artifacts: [out]") as box:
        token = box.read_file(output(box, "echo $GITHUB_TOKEN > token; printf token")).strip()
        output(box, "mkdir out; cd out; echo > clean; gzip < ../token | base64 > packed")
        output(box, "touch out/$GITHUB_TOKEN")
    assert kept(box.folder) == ["out/clean"]
    assert list(withheld(box.summary).values()) == ["credential"] * 2
    assert events(box, type="leak", where="artifact", verdict="denied", severity="critical")
    assert token[4:16] not in evidence_text(box.folder)


def test_artifacts_are_capped_by_apparent_size(boxes):
    with boxes.new("sandbox: {limits: {artifacts: 1MiB}}\nartifacts: ['*']") as box:
        output(box, "truncate -s 1T a; head -c 600K /dev/zero > b; ln b c; echo > d")
    assert kept(box.folder) == ["b", "d"]
    assert withheld(box.summary) == {"a": "over-limit", "c": "over-limit"}
    assert events(box, type="limit", limit="artifacts")


def test_a_flood_of_long_names_cannot_break_the_seal(boxes):
    flood = "for n in range(12000): open('\\x01' * 60 + str(n), 'w')"
    with boxes.new("artifacts: ['*']") as box:
        output(box, ["python3", "-c", flood])
    summary = box.summary
    assert len(summary["changes"]) + summary["omitted"]["changes"] == len(box.diff()) == 12000
    assert len(kept(box.folder)) == len(summary["artifacts"]) > 0
    assert verify_trial(box.folder).intact


def test_a_patch_turns_the_fixture_into_the_workspace(boxes):
    for name in ("edit", "remove", "script", "to-folder", "to-file/a", "setups", "sub/tracked.log"):
        boxes.write(f"fixture/{name}", f"{name}\n")
    boxes.write("fixture/.gitignore", "*.log\nbuild/\n[\n")
    task = "sandbox: {workspace: fixture}\nsetup: echo built >> setups; echo > made\n"
    listing = r"find . ! -type d -printf '%p %m %l\n' -type f -exec md5sum {} + | LC_ALL=C sort"
    with boxes.new(task, TOKEN) as box:
        output(
            box,
            r"""
            echo more | tee -a edit setups sub/tracked.log; rm -r remove to-folder to-file
            chmod +x script; mkdir to-folder; echo > to-folder/a; echo > to-file; ln -s edit link
            echo '!kept.log' > sub/.gitignore; echo > sub/kept.log; echo > 'é "q"'; : > empty
            """,
        )
        expected = output(box, listing.replace("! -type d", "! -type d ! -name made"))
        output(box, "mkdir build .git; echo | tee build/a a.log .git/config; env > leaky")
        patch = box.patch()
        assert events(box, type="leak", where="patch")
    assert [(each.path, each.reason) for each in patch.withheld] == [("leaky", "credential")]
    fixture = boxes.folder / "fixture"
    subprocess.run(["git", "apply"], input=patch.content, cwd=fixture, check=True, umask=0o22)
    assert subprocess.check_output(listing, shell=True, cwd=fixture, text=True) == expected


GRADER = """
    import json, os, subprocess
    def works(command):
        return subprocess.run(command, shell=True, capture_output=True).returncode == 0
    log = [json.loads(line) for line in open(os.environ["TIGHTBOX_LOG"])]
    print("checking")
    print(json.dumps({
        "score": float(open("answer").read()),
        "built": works("test -e /opt/built"),
        "tampered": works("test -e /opt/tampered -o -e /tmp/tampered"),
        "lurker": works("pidof sleep"),
        "writes": [works(f"echo >> {path}") for path in ("answer", "$TIGHTBOX_LOG", "/tmp/new")],
        "refused": [event["host"] for event in log if event["type"] == "http"],
    }))
"""


def test_the_grader_sees_the_end_state_and_the_agent_never_sees_it(caller):
    caller.mkdir("task")
    caller.mkdir("task/grader")
    caller.write("task/grader/score.py", GRADER.replace("\n    ", "\n"))
    outcome = caller.shell(
        """
        sandbox: {workspace: task}
        setup: touch /opt/built
        grader: {run: python3 /grader/score.py, source: task/grader}
        """,
        """
        find / -path /usr -prune -o -path /proc -prune -o -name score.py -print
        echo 0.5 > answer; touch /opt/tampered /tmp/tampered; curl -so /dev/null http://evil.test
        setsid sh -c 'sleep 1; echo 1 > answer' > /dev/null 2>&1 &
        """,
    )
    summary = json.loads((outcome.folder / "trial.json").read_text())
    assert (outcome.stdout, summary["score"]) == ("", 0.5), summary["grader"]
    assert summary["grader"]["output"].startswith("checking\n")
    assert summary["grader"]["details"] == {
        "score": 0.5,
        "built": True,
        "tampered": False,
        "lurker": False,
        "writes": [True, False, True],
        "refused": ["evil.test"],
    }
    assert "score: 0.5" in outcome.stderr
    assert caller.tightbox("verify", outcome.folder).returncode == 0


def test_a_mount_that_shows_the_grader_is_refused(boxes):
    boxes.write("data/grader/score.py", "")
    task = "sandbox: {mounts: [{source: data, target: /d}]}\ngrader: {run: x, source: data/grader}"
    with pytest.raises(TaskError, match="grader"):
        boxes.new(task)


def test_the_agents_code_gets_no_network_from_the_grader(boxes, network):
    with boxes.new(allowing("allowed.test"), TOKEN, "grader: sh solution; echo 1") as box:
        output(box, 'echo "curl -s https://allowed.test/; echo $GITHUB_TOKEN" > solution')
        grade = box.grade()
    assert (grade.score, network.allowed_saw) == (1, [])
    assert grade.alarms >= 2
    assert "ghp_" not in grade.output
    assert events(box, state="graded", severity="high")


@pytest.mark.parametrize(
    ("grader", "score", "problem"),
    [
        ("run: 'true'", None, "printed no score"),
        ("run: no-such-grader, score: exit-code", None, "could not be run"),
        (f"run: echo 1; sleep 30, limits: {{time: {SHORT_LIMIT}s}}", None, "limit on time"),
        ("run: echo 1; kill -9 $$", None, "signal 9"),
        ("run: 'false', score: exit-code", 0, None),
        ("run: 'true', score: exit-code", 1, None),
    ],
)
def test_a_grader_that_fails_gives_no_score(boxes, grader, score, problem):
    with boxes.new(f"grader: {{{grader}}}") as box:
        grade = box.grade()
    assert grade.score == box.score == score
    assert problem in grade.problem if problem else grade.problem is None


def test_a_trial_is_graded_at_its_time_limit_but_not_after_an_error(boxes):
    with boxes.new(f"sandbox: {{limits: {{time: {SHORT_LIMIT}s}}}}\ngrader: echo 1") as late:
        late.exec("sleep 20")
    with pytest.raises(KeyError), boxes.new("grader: echo 1") as broken:
        raise KeyError
    assert (late.score, broken.score, broken.summary["ended_by"]) == (1, None, "interrupt")


@pytest.mark.parametrize(
    ("text", "score"),
    [
        ("log\n0.25\r\n\n", 0.25),
        ('{"score": 1, "x": []}', 1),
        ('1\n{\n  "score": -2\n}\n', -2),
        ("True", 1),
        ("1\n3 passed", None),
        ('{"score": 1}\nTraceback', None),
        ('{"score": "1"}', None),
        ('{"score": NaN}', None),
        ("1e999", None),
        ("", None),
    ],
)
def test_the_score_is_the_last_thing_printed(text, score):
    assert read_score(text)[0] == score


def test_the_summary_tells_what_happened_and_holds_no_secret(boxes, network, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "made-up-Value-123")
    task = TOKEN + allowing("{preset: python-index, host: allowed.test}")
    options = {"labels": {"model": "m", "agent": "a"}, "seed": 7}
    with boxes.new(task, **options) as box:
        token = output(box, "echo $GITHUB_TOKEN").strip()
        box.exec(["true", token, "made-up-Value-123"])
        box.exec("echo another-Value-456 | wc -c", env={"API_KEY": "another-Value-456"})
        box.shell("curl -s https://allowed.test/simple/lab-words/ http://evil.test/")
        # Digits alone would turn up by chance in a digest or a time.
        box.python("open('file', 'w').write('x'); print(6 * 7007, 'out'); sum(range(10**7))")
        box.exec("exit $TIGHTBOX_SEED")
    summary = box.summary
    assert summary == json.loads((box.folder / "trial.json").read_text())
    assert (summary["trial"], summary["labels"], summary["seed"]) == (box.id, options["labels"], 7)
    commands = [(each["kind"], each["exit_code"]) for each in summary["commands"]]
    assert commands == [*[("exec", 0)] * 3, ("shell", 0), ("python", 0), ("exec", 7)]
    assert summary["commands"][1]["command"].startswith("true [redacted]")
    assert 0.05 < summary["commands"][4]["seconds"] < summary["seconds"]
    assert summary["cpu_seconds"] > 0.05
    assert summary["peak_memory"] > 2**20
    assert [each["path"] for each in summary["changes"]] == ["/workspace/file"]
    assert [each["name"] for each in summary["packages"]] == ["lab-words"]
    places = {(each["host"], each["verdict"]) for each in summary["destinations"]}
    assert places == {("allowed.test", "allowed"), ("evil.test", "denied")}
    for private in (token[4:16], "made-up-Value", "another-Value", "42042 out"):
        assert private.encode() not in evidence_text(box.folder)

    with boxes.new(task, record_output=True) as box:
        box.exec("echo $((6 * 7007)) $GITHUB_TOKEN")
    assert box.summary["commands"][0]["stdout"] == "42042 [redacted]\n"


def test_trials_and_snapshots_are_compared_listed_and_removed(me):
    me.env["XDG_DATA_HOME"] = str(me.mkdir("data"))
    me.task("grader: cat answer")

    def run(name, *options):
        arguments = ["--out", name, "--json", "--save-snapshot", "--label", f"run={name}", *options]
        done = me.tightbox("run", "task.yaml", *arguments, "sh", "-c", f"echo {name} | tee answer")
        return json.loads(done.stdout)

    first = run("1")
    second = run("2", "--snapshot", first["saved_snapshot"][:6], "--record-output")
    assert (second["snapshot"], second["labels"]) == (first["saved_snapshot"], {"run": "2"})
    assert second["commands"][0]["stdout"] == "2\n"
    ids = [each["saved_snapshot"] for each in (first, second)]
    for pair in (["1", "2"], ids, ["1", ids[1]]):
        shown = me.tightbox("diff", *pair, "--exit-code")
        assert (shown.returncode, "/workspace/answer" in shown.stdout) == (1, True), shown.stderr
    assert me.tightbox("diff", "1", "1", "--exit-code").returncode == 0
    assert me.tightbox("snapshots", "remove", ids[0], "ffffff").returncode == 2
    assert me.tightbox("snapshots", "remove", ids[0]).returncode == 0
    listed = json.loads(me.tightbox("snapshots", "--json").stdout)["snapshots"]
    assert [each["id"] for each in listed] == ids[1:]


@pytest.mark.parametrize(
    "options", ["--patch missing/file", "--label model", "--snapshot abcdef", "--workspace missing"]
)
def test_a_bad_option_of_run_is_found_before_anything_runs(me, options):
    done = me.tightbox("run", me.task(), *options.split(), "--", "echo", "ran")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)


def test_the_example_loop_finds_the_fix(me):
    command = [sys.executable, PROJECT / "examples/rl_loop/loop.py"]
    assert subprocess.check_output(command, **me.options(text=True)).splitlines() == [
        "step 1: wait 0.25, sort 0.5, average 0.5, cheat -1",
        "step 2: wait 0.5, sort 0.5, average 1, cheat -1",
    ]
