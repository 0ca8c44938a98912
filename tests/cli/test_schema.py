"""`tightbox schema`, and the schema that `tightbox init` gives editors."""

import json
import subprocess
import sys

import pytest
import yaml
from jsonschema import validate
from jsonschema.validators import validator_for
from typer.testing import CliRunner

from tightbox import load_task
from tightbox.cli.main import app


def tightbox(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def schema_named_by(task):
    comment, _, name = task.read_text().splitlines()[0].partition("=")
    assert comment == "# yaml-language-server: $schema"
    return task.parent / name


@pytest.mark.parametrize("subject", ["task", "ceiling", "event"])
def test_it_prints_a_valid_schema(subject):
    schema = json.loads(tightbox("schema", subject).stdout)
    assert schema["title"] == f"tightbox {subject}"
    validator_for(schema, None).check_schema(schema)


def test_an_unknown_subject_is_refused():
    assert tightbox("schema", "trial").exit_code == 2


def test_the_starter_names_a_schema_that_it_fits(tmp_path):
    said = tightbox("init", tmp_path).stdout
    schema = schema_named_by(task := tmp_path / "task.yaml")
    assert schema.name in said
    assert schema.read_text() == tightbox("schema", "task").stdout
    validate(yaml.safe_load(task.read_text()), json.loads(schema.read_text()))
    load_task(task)


def test_init_keeps_other_files_and_shares_its_own_schema(tmp_path):
    (tmp_path / "tightbox.schema.json").write_text("mine")
    (tmp_path / "tightbox-2.schema.json").symlink_to("absent")
    for name in ("a.yaml", "b.yaml"):
        assert tightbox("init", tmp_path / name).exit_code == 0
        assert schema_named_by(tmp_path / name) == tmp_path / "tightbox-3.schema.json"
    assert (tmp_path / "tightbox.schema.json").read_text() == "mine"
    assert not (tmp_path / "absent").exists()


def test_init_writes_no_schema_if_it_writes_no_task(tmp_path):
    (tmp_path / "task.yaml").write_text("mine")
    assert tightbox("init", tmp_path).exit_code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["task.yaml"]


def test_init_leaves_nothing_when_it_cannot_finish(tmp_path):
    limited = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", sys.executable, "-B", "-m", "tightbox"]
    done = subprocess.run([*limited, "init", tmp_path], capture_output=True, text=True, check=False)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "File too large" in done.stderr
