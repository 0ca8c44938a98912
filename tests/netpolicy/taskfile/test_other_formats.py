import pytest

from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.load import load_task

DOCKERFILE = '# syntax=example\nARG BASE=a\n\nFROM $BASE\nRUN echo "a: b: c"\n'
TOML = 'version = "1.0"\n\n[agent]\ntimeout_sec = 900\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("Dockerfile", DOCKERFILE, "is a Dockerfile.*build: FOLDER"),
        ("agent.dockerfile", "from base\n", "is a Dockerfile"),
        ("Dockerfile", "FROM a\nCOPY <<END /a.yaml\nversion: 1\nEND\n", "is a Dockerfile"),
        ("image", DOCKERFILE.replace("\n", "\r\n"), "is a Dockerfile"),
        ("task.toml", TOML, "Harbor task"),
        ("task.yaml", TOML, "is TOML"),
        ("devcontainer.json", '// mine\n{"image": "a"}', "dev container"),
        ("pod.yaml", "apiVersion: v1\nkind: Pod\n", "Kubernetes"),
        ("eval.py", "from inspect_ai import task\n", "inspect eval"),
        ("agent", "#!/bin/sh\necho hello\n", "task.yaml -- COMMAND"),
        ("trials.jsonl", '{"task": "a"}\n{"task": "b"}\n', "tightbox batch"),
        ("Dockerfile.yaml", "version: 1\nnetwrok: {}\n", 'Did you mean "network"'),
    ],
)
def test_another_kind_of_file_is_named_with_how_to_use_it(tmp_path, name, text, words, encoding):
    (path := tmp_path / name).write_text(text, encoding, newline="")
    with pytest.raises(TaskError, match=words):
        load_task(path)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [("task.toml", TOML, "Harbor task"), ("task.yaml", "version: 1", "task.yaml: Name that file")],
)
def test_a_folder_is_named_by_what_it_holds(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(TaskError, match=f"is a folder.*{words}"):
        load_task(tmp_path)
