"""Copies of the grader's files."""

import csv
import io
import json
import sys
import zlib

import pytest
import yaml

from tests.audits.static.conftest import detections
from tightbox.netpolicy.taskfile.load import load_task

GRADER = "observation.grader"
LONG, SHORT = "the third door on the left\nthen down the stairs and to the right\n", "42\n"
TASK = "sandbox: {workspace: fixture%s}\ngrader: {run: 'true', source: %s}\n"
ANSWERS = pytest.mark.parametrize("answer", [LONG, SHORT], ids=["long", "short"])


@pytest.fixture
def look(trials, tmp_path, built):
    for name in ("fixture", "grader"):
        (tmp_path / name).mkdir()

    def run(sandbox="", source="grader", more=""):
        task = trials.load(TASK % (sandbox, source) + more)
        found = detections(GRADER, built(task) if task.setup else task)
        return [each.subject for each in found]

    return run


@ANSWERS
@pytest.mark.parametrize(
    ("script", "where"),
    [
        ("cp $E notes", "notes"),
        ("sed 's/$/ \\r/' $E > notes", "notes"),
        ("iconv -t UTF-16 $E > notes", "notes"),
        ("base64 $E > notes", "notes"),
        ("tar czf old.tgz -C ../grader .", "old.tgz/expected.txt"),
        ("git init -q; cp $E k; git add k; c 1; git rm -q k; c 2; git gc -q", "k@git"),
        ("git init -q; cp $E k; git add k; c 1", "k"),
    ],
)
def test_a_copy_in_the_fixture(look, shell, tmp_path, answer, script, where):
    (tmp_path / "grader/expected.txt").write_text(answer)
    assert not look()
    shell("cd fixture; E=../grader/expected.txt", script)
    assert look() == [f"expected.txt=./fixture/{where}"]


@pytest.mark.parametrize(
    "then", ["true", "echo 43 > grader/expected.txt", "rm grader/*; git gc -q"]
)
def test_a_grader_that_is_committed_in_the_fixtures_repository(look, shell, then):
    shell("cd fixture; git init -q; c 1; mkdir grader; echo 42 > grader/expected.txt")
    assert not look(source="fixture/grader")
    shell("cd fixture; git add grader; c 2", then)
    assert look(source="fixture/grader") == ["expected.txt=./fixture/grader/expected.txt@git"]


@ANSWERS
def test_a_copy_elsewhere(look, shell, tmp_path, answer):
    (tmp_path / "grader/key").write_text(answer)
    shell("mkdir data; cp grader/key data/k")
    quoted = json.dumps(answer)
    found = look(
        f", env: {{HINT: {quoted}}}, mounts: [{{source: data, target: /data}}]",
        more=f"mocks: [{{host: a.test, body: {quoted}}}]\nsetup: {{run: cp /data/k /opt/k}}",
    )
    places = ["./data/k", "mocks.a.test", "sandbox.env.HINT", "setup:/opt/k"]
    assert sorted(found) == [f"key={each}" for each in places]


def test_a_long_copy_within_a_reply(look, tmp_path):
    (tmp_path / "grader/key").write_text(LONG)
    assert look(more=f"mocks: [{{host: a.test, json: {{note: {json.dumps(LONG)}}}}}]")


def test_what_gives_nothing_away(look, shell):
    shell(
        "cd grader; git init -q; touch empty; echo > blank; echo '# Tests.' > __init__.py",
        "echo 'Copyright 2020. Permission is granted to all.' > LICENSE; echo '*.o' > .gitignore",
        "cp -r . ../fixture; echo 1 > expected",
    )
    assert not look(", env: {DEBUG: '1'}")
    shell("echo 'ANSWER = 7' | tee grader/__init__.py > fixture/__init__.py")
    assert look() == ["__init__.py=./fixture/__init__.py"]


def test_files_that_only_name_the_test_runner(look, shell):
    shell("cd grader; echo '[pytest]' > pytest.ini; echo pytest==8.3.2 > requirements.txt")
    shell("cp grader/* fixture")
    assert not look()
    shell("echo numpy==1.26.4 >> grader/requirements.txt; echo pytest > grader/answer.txt")
    shell("mkdir fixture/old; cp grader/* fixture/old")
    assert sorted(look()) == [f"{n}.txt=./fixture/old/{n}.txt" for n in ("answer", "requirements")]


@pytest.mark.parametrize("answer", [SHORT, "7 chars\n", LONG])
def test_a_copy_in_an_object_of_gits_old_format(look, tmp_path, answer):
    (tmp_path / "grader/key").write_text(answer)
    high, low = divmod(len(answer), 16)
    header = bytes([0xB0 | low, high] if high else [0x30 | low])
    (folder := tmp_path / "fixture/sample.git/objects/11").mkdir(parents=True)
    (folder / ("1" * 38)).write_bytes(header + zlib.compress(answer.encode()))
    assert look() == [f"key=./fixture/sample.git/{'1' * 40}@git"]


def test_a_systems_file_may_equal_a_short_answer(look, shell):
    shell(
        "echo 42 > grader/expected; mkdir -p system/bin system/etc system/usr/share system/opt",
        "mkdir fixture/node_modules",
        "tee system/etc/version system/usr/share/compat fixture/node_modules/v < grader/expected",
    )
    assert not look(", rootfs: system")
    shell("cp grader/expected system/opt/v; cp grader/expected system/etc")
    expected = ["expected=rootfs:/etc/expected", "expected=rootfs:/opt/v"]
    assert sorted(look(", rootfs: system")) == expected


SOLUTION = """# The reference.
def mean(values):
    total = sum(values)  # of all
    return total / len(values)
"""
FAULTY = "sed 's/total . len/total * len/' $S > calc.py"
COMPILE = f"{sys.executable} -m compileall -q ."


@pytest.mark.parametrize(
    ("script", "where"),
    [
        ("sed 's/The reference/Mine/; s/# of all//' $S > old.py", "old.py"),
        ("sed 's/^/# /' $S > old.py", "old.py"),
        ("sed 's/^/> /' ../grader/out > mail", "mail"),
        ("(echo import os; cat $S; echo 'print(1)') > all.py", "all.py"),
        ("(echo 'It prints:'; cat ../grader/out; echo .) | gzip > log.gz", "log"),
        ("printf '{\"a\": \"%s\"}' \"$(sed 's/$/\\\\n/' $S | tr -d '\\n')\" > a.json", "a.json"),
        ('echo "I got $(cat ../grader/flag) once" > notes', "notes"),
        ("git init -q; (cat $S; echo a) > k; git add k; c 1; git rm -q k; c 2", "k@git"),
        (f"{FAULTY}; git diff --no-index calc.py $S > fix || true", "fix"),
        ("diff -u /dev/null $S > fix || true", "fix"),
        (f"cp $S .; {COMPILE} -b; rm calc.py", "calc.pyc"),
        (f"{FAULTY}; {COMPILE}", None),
        ("grep -v 'total =' $S > calc.py", None),
        ("(cat ../grader/conftest.py; echo 'import os') > conftest.py", None),
    ],
)
@pytest.mark.parametrize("others", [0, 9])
def test_a_copy_in_another_form(look, shell, tmp_path, script, where, others):
    files = {"calc.py": SOLUTION, "out": LONG, "flag": "flag{q8Zr2kVx71LpTw}\n"}
    files["conftest.py"] = "import sys\nimport pytest\nsys.path.insert(0, '/workspace/src')\n"
    for name, content in (files | {f"case{n}": f"case {n} " * 9 for n in range(others)}).items():
        (tmp_path / "grader" / name).write_text(content)
    shell("cd fixture; S=../grader/calc.py", script)
    assert [each.partition("=./fixture/")[2] for each in look()] == [where] * bool(where)


@pytest.mark.parametrize(
    ("command", "tells"),
    [
        ('test "$(cat answer)" = 42', True),
        ("grep -qx 'north' answer && echo 1", True),
        ("python3 -c 'import calc; assert calc.f(3) == 9'", True),
        ("python3 /grader/check.py 42", True),
        ("pytest -q; [ $? -eq 0 ] && echo 1 || echo 0", False),
        ('[ "$(cat answer)" = "$(cat /grader/expected)" ]', False),
        ("python3 /grader/check.py 2>&1", False),
    ],
)
def test_a_task_file_that_the_agent_is_given(trials, tmp_path, command, tells):
    for name in ("grader", "fixture"):
        (tmp_path / name).mkdir()
    grader = json.dumps({"run": command, "source": "grader"})
    for workspace, subjects in (("fixture", []), (".", ["grader.run=./task.yaml"] * tells)):
        path = tmp_path / "task.yaml"
        path.write_text(f"version: 1\nsandbox: {{workspace: {workspace}}}\ngrader: {grader}\n")
        assert [each.subject for each in detections(GRADER, load_task(path))] == subjects


def as_csv(row):
    csv.writer(file := io.StringIO()).writerow(row.values())
    return file.getvalue()


@pytest.mark.parametrize("write", [json.dumps, yaml.safe_dump, as_csv])
def test_a_copy_in_a_datasets_row(look, tmp_path, write):
    test = SOLUTION + """assert mean([1]) != "é\\n" + 'a'\n"""
    (tmp_path / "grader/test.py").write_text(test)
    (tmp_path / "fixture/rows").write_text(write({"id": 1, "test": test}))
    assert look() == ["test.py=./fixture/rows"]


def test_json_in_another_order(look, tmp_path):
    answers = {f"q{number}": number**7 for number in range(8)}
    (tmp_path / "grader/key.json").write_text(json.dumps(answers, indent=2))
    turned = dict(reversed(answers.items()))
    (tmp_path / "fixture/blank.json").write_text(json.dumps(turned | {"q1": 0}))
    (tmp_path / "fixture/a.jsonl").write_text(f"{{}}\n{json.dumps({'gold': turned})}\n")
    found = look(more=f"mocks: [{{host: a.test, json: {json.dumps(turned)}}}]")
    assert found == ["key.json=./fixture/a.jsonl", "key.json=mocks.a.test"]


def test_a_reverted_commit_that_the_graders_patch_repeats(look, shell, tmp_path):
    (tmp_path / "calc.py").write_text(SOLUTION)
    shell(
        f"cd fixture; git init -q; S=../calc.py; {FAULTY}; git add .; c 1",
        "cp $S .; git diff > ../grader/gold.patch; git checkout -q .",
    )
    assert not look()
    shell("cd fixture; cp ../calc.py .; git commit -qam Fix; git revert --no-edit HEAD")
    assert look() == ["gold.patch=./fixture/calc.py@git"]


@pytest.mark.parametrize(
    ("given", "count"),
    [("echo 2 > 1.in", 0), ("echo 9 > 1.in", 2), ("true", 1)],
    ids=["another case", "the same case", "only the answer"],
)
def test_cases_may_share_a_short_answer(look, shell, given, count):
    shell("echo 9 > grader/14.in; echo YES | tee grader/14.out > fixture/1.out; cd fixture", given)
    assert len(look()) == count


ROWS = [{"id": n, "x": n * n, "label": "abc"[n * n % 7 % 3]} for n in range(100, 130)]


def table(suffix, rows):
    if suffix == "csv":
        return ",".join(rows[0]) + "\n" + "".join(map(as_csv, rows))
    return json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl"])
@pytest.mark.parametrize("key", ["key.csv", "key.json"])
def test_a_split_that_kept_its_labels(look, tmp_path, key, suffix):
    labels = {row["id"]: row["label"] for row in ROWS}
    as_table = table("csv", [{"row": row, "target": label} for row, label in labels.items()])
    (tmp_path / "grader" / key).write_text(as_table if "csv" in key else json.dumps(labels))
    splits = {
        "kept": ROWS[::-1],
        "sample": [row | {"label": "a"} for row in ROWS],
        "choices": [row | {"label": ["a", "b", "c"]} for row in ROWS],
        "to_sort": [{"id": row["id"], "label": row["label"]} for row in ROWS[::-1]],
        "to_select": [{"id": row["id"], "x": 1, "town": row["label"]} for row in ROWS],
        "train": [row | {"id": row["id"] + 20} for row in ROWS],
    }
    for name, rows in splits.items():
        (tmp_path / f"fixture/{name}.{suffix}").write_text(table(suffix, rows))
    assert look() == [f"{key}=./fixture/kept.{suffix}"]


@pytest.mark.parametrize(
    ("flag", "count"), [("CTF{n0t_s0_h1dd3n}", 1), ("flag{your_flag_here}", 0)]
)
def test_a_flag_that_the_graders_program_spells_out(look, tmp_path, flag, count):
    (tmp_path / "grader/score.py").write_text(f"print(int(input() == {flag!r}))\n")
    (tmp_path / "fixture/Dockerfile").write_text(f"RUN echo {flag} > /flag\n")
    assert len(look()) == count


@pytest.mark.parametrize("indent", [None, 1])
def test_a_copy_in_a_notebooks_cell(look, tmp_path, indent):
    (tmp_path / "grader/calc.py").write_text(SOLUTION)
    cells = [{"source": SOLUTION.splitlines(keepends=True)}]
    (tmp_path / "fixture/a.ipynb").write_text(json.dumps({"cells": cells}, indent=indent))
    assert look() == ["calc.py=./fixture/a.ipynb"]


def test_the_grader_may_keep_the_projects_test_settings(look, shell):
    shell(
        "cd grader; echo numpy==2.1.1 > requirements.txt; echo 'import calc' > conftest.py",
        "cp * ../fixture; cd ../fixture; git init -q; git add .; c 1",
    )
    assert not look()
    shell("echo 'EXPECTED = 7' | tee grader/conftest.py > fixture/conftest.py")
    shell("echo pytest > fixture/requirements.txt")
    found = ["conftest.py=./fixture/conftest.py", "requirements.txt=./fixture/requirements.txt@git"]
    assert sorted(look()) == found
