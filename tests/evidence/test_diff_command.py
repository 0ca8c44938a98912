import json
from itertools import count
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from tests.evidence.trials import FORMAT_1, write_trial
from tightbox.cli.diff import MAX_ROWS, diff
from tightbox.evidence.folders import default_trial_folder
from tightbox.sandboxes.errors import SnapshotError


def change(path, digest="a" * 64, **fields):
    entry = {"path": path, "kind": "added", "type": "file", "mode": 0o644, "size": 3}
    return entry | {"sha256": digest, **fields}


def command(text, exit_code=0, seconds=1):
    return {"command": text, "exit_code": exit_code, "seconds": seconds, "kind": "exec"}


def destination(host, count=1):
    return {"host": host, "port": 443, "verdict": "allowed", "count": count}


def package(name, version):
    return {"name": name, "version": version, "host": "index.test", "verdict": "allowed"}


SHARED = {
    "task": "demo",
    "baseline_digest": "b" * 64,
    "changes": [change("/workspace/a.py")],
    "commands": [command("make"), command("make test")],
    "destinations": [destination("a.test")],
    "packages": [package("left", "1.0")],
    "omitted": {},
}


@pytest.fixture
def trial(tmp_path):
    names = map("trial-{}".format, count())

    def make(**fields):
        name = next(names)
        return write_trial(tmp_path / name, name, **SHARED | {"score": 1} | fields)

    return make


@pytest.fixture
def snapshots(monkeypatch):
    def find_snapshot(name):
        if not "5eed00".startswith(name):
            raise SnapshotError("There is no such snapshot.")
        return SimpleNamespace(describe=lambda: SHARED | {"snapshot": "5eed00"})

    monkeypatch.setattr("tightbox.cli.diff.find_snapshot", find_snapshot)


def run(*arguments):
    app = typer.Typer()
    app.command()(diff)
    return CliRunner().invoke(
        app, list(map(str, arguments)), env={"COLUMNS": "80"}, catch_exceptions=False
    )


def report(a, b):
    return json.loads(run(a, b, "--json").stdout)


def test_trials_that_differ_only_in_timing_are_the_same(trial):
    slower = [command("make", seconds=9), command("make test")]
    result = run(trial(), trial(commands=slower) / "trial.json", "--exit-code")
    assert result.exit_code == 0
    assert result.stdout.endswith("No differences.\n")


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        ({"changes": [change("/workspace/a.py", "c" * 64)]}, "cccccccccccc"),
        ({"changes": [change("/workspace/a.py", mode=0o755)]}, "755"),
        ({"changes": []}, "unchanged"),
        ({"changes": SHARED["changes"] * 2}, "1 different, 1 alike"),
        ({"commands": [command("make"), command("make test", 2)]}, "make test (exit 2)"),
        ({"commands": SHARED["commands"][::-1]}, "2 different, 1 alike"),
        ({"destinations": [destination("a.test", 5)]}, "5 allowed"),
        ({"packages": [package("left", "2.0")]}, "2.0"),
        ({"score": 0.25}, "0.25"),
        ({"score": None}, "score"),
        ({"exit_code": 77}, "77"),
        ({"baseline_digest": "d" * 64}, "baselines differ"),
    ],
)
def test_each_difference_is_shown(trial, fields, shown):
    a, b = trial(), trial(**fields)
    result = run(a, b)
    assert result.exit_code == 0
    assert shown in result.stdout
    assert result.stdout.endswith("A and B differ.\n")
    assert run(a, b, "--exit-code").exit_code == 1


def test_an_extra_command_does_not_shift_the_rest(trial):
    commands = report(trial(), trial(commands=[command("ls"), *SHARED["commands"]]))["commands"]
    [difference] = commands["differences"]
    assert (difference["a"], difference["b"]["command"], commands["same"]) == (None, "ls", 2)


def test_long_commands_are_shown_from_where_they_part(trial):
    a, b = (trial(commands=[command("echo; " * 100 + end)]) for end in ("first", "second"))
    assert "second" in run(a, b).stdout


@pytest.mark.parametrize(
    ("fields", "caveat"),
    [
        ({"omitted": {"changes": 4}}, "was cut: 4"),
        ({"changes": [change("/big", None)]}, "no hash"),
        ({"commands": [command("x" * 1997 + "...")]}, "clipped"),
        ({"complete": False, "problem": "the proxy died"}, "the proxy died"),
        ({"baseline_digest": None}, "baseline"),
    ],
)
def test_doubt_is_never_called_sameness(trial, fields, caveat):
    a, b = trial(**fields), trial(**fields)
    assert report(a, b)["verdict"] == "inconclusive"
    assert caveat in report(a, b)["caveats"][0]
    result = run(a, b, "--exit-code")
    assert result.exit_code == 1
    assert "No differences" not in result.stdout


def test_a_trial_without_the_lists_is_read_and_not_taken_as_empty(trial):
    result = report(FORMAT_1, trial())
    assert (result["verdict"], result["changes"]) == ("inconclusive", None)
    assert "A does not verify" in result["caveats"][0]
    assert "A has no record" in result["caveats"][1]
    assert "File changes: not compared" in run(FORMAT_1, trial()).stdout


def test_a_trial_id_and_a_snapshot_prefix_are_found(snapshots):
    write_trial(default_trial_folder("kept"), "kept", **SHARED, score=1)
    result = report("kept", "5ee")
    assert (result["verdict"], result["a"]["id"], result["b"]["id"]) == ("same", "kept", "5eed00")
    assert run("kept", "5ee").exit_code == 0


def test_hostile_text_stays_text_and_fits(trial):
    text = "[red]:smile:\x1b[2J\n\u202e\udcff" * 40
    hostile = trial(
        task=text,
        labels={text: text},
        changes=[change(f"{text}{number}", text, mode=-(9**99)) for number in range(MAX_ROWS + 2)],
        commands=[command(text) | {"user": text}],
        destinations=[destination(text)],
        packages=[package(text, text)],
        complete=False,
        problem=text,
    )
    output = run(trial(), hostile).stdout
    assert "[red]:smile:\\x1b[2J" in output
    assert "and 3 more" in output
    assert all(line.isprintable() and len(line) <= 80 for line in output.split("\n"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not a JSON object"),
        ("[" * 100_000, "not a JSON object"),
        ('{"v": 2}', "not in format 1"),
        ('{"v": 1}', "trial is missing"),
        ('{"v": 1, "trial": "t", "changes": 3}', "changes is not a list"),
        ('{"v": 1, "trial": "t", "changes": [[]]}', "changes[0] is not an object"),
        ('{"v": 1, "trial": "t", "commands": [{"command": []}]}', "commands[0].command has a bad"),
        ('{"v": 1, "trial": "t", "score": NaN}', "score has a bad value"),
        ('{"v": 1, "trial": "t", "omitted": {"changes": "x"}}', "omitted.changes has a bad"),
    ],
    ids=range(9),
)
def test_a_malformed_summary_is_bad_input(trial, text, cause):
    a, b = trial(), trial()
    (b / "trial.json").write_text(text)
    result = run(a, b)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"tightbox: {b}: ")
    assert cause in report(a, b)["error"]


def test_what_names_nothing_is_bad_input(trial, tmp_path, snapshots):
    (tmp_path / "file").touch()
    for name in ("", "absent", "x" * 5000, tmp_path, tmp_path / "absent", tmp_path / "file"):
        result = run(trial(), name)
        assert (result.exit_code, result.stdout) == (2, "")
        assert result.stderr.startswith("tightbox: ")
