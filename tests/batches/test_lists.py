"""Everything that is wrong with a batch is found before it runs."""

import json

import pytest

from tightbox import Batch, BatchError, BatchTrial
from tightbox.batches.layout import folder_name
from tightbox.batches.plan import Requirements, plan
from tightbox.batches.ray.upload import obstacles
from tightbox.batches.spec import read_list, repeated

GOOD = '{"task": "task.yaml", "command": "true"}'


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"task": "task.yaml", "comand": "x"}', 'Did you mean "command"?'),
        ('{"task": "task.yaml"}', "There is no command"),
        ('{"command": "x"}', "There is no task"),
        ('{"task": "task.yaml", "command": []}', "The command is empty"),
        ('{"task": "task.yaml", "command": ["a", 1]}', "must be text"),
        ('{"task": "task.yaml", "command": "x", "command": "y"}', "is repeated"),
        ('{"task": "task.yaml", "command": "x", "seed": "1"}', "whole number"),
        ('{"task": "task.yaml", "command": "x", "env": {"A": []}}', 'In env, "A" must be'),
        ('{"task": "task.yaml", "command": "x", "id": 1}', "is taken by"),
        ('{"task": "task.yaml", "command": "x", "id": "a\\u001b"}', "not printable"),
        ('{"task": "task.yaml", "command": "x", "snapshot": "none"}', "snapshot"),
        ('{"task": "task.yaml", "command": "x", "workspace": "."}', "Keep it elsewhere"),
        ('{"task": "missing.yaml", "command": "x"}', "no such file"),
        ('{"task": "task.yaml", "command": "x"', "This is not JSON"),
        ("7", "not an object"),
    ],
)
def test_bad_line_is_named_and_nothing_runs(boxes, line, cause):
    boxes.task()
    path = boxes.write("list.jsonl", f"{GOOD}\n\n{line}\n")
    with pytest.raises(BatchError) as raised:
        Batch(path, boxes.folder / "out").run()
    assert str(raised.value).startswith(f"{path}:3: ")
    assert cause in str(raised.value)
    assert not (boxes.folder / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_list_from_windows_reads_alike_and_overrides_the_defaults(tmp_path, encoding):
    first = {"task": "t.yaml", "input": "é\u2028", "labels": {"n": 1}, "seed": None}
    text = f"{json.dumps(first, ensure_ascii=False)}\r\n\r\n{json.dumps({'id': 2.0})}"
    (path := tmp_path / "list.jsonl").write_bytes(text.encode(encoding))
    defaults = BatchTrial("default.yaml", ["run"], labels={"n": "0", "model": "m"}, seed=5)
    one, two = read_list(path, defaults)
    assert (one.task, one.input, one.seed) == (str(tmp_path / "t.yaml"), "é\u2028".encode(), 5)
    assert one.labels == {"n": "1", "model": "m"}
    assert (two.id, two.task, two.command) == ("2", "default.yaml", ("run",))
    assert [(each.id, each.seed) for each in repeated([two], 2)] == [("2.1", 5), ("2.2", 6)]


def test_id_is_one_folder_whatever_it_holds():
    names = [folder_name(id) for id in ("a/b", "..", ".", "a%2Fb", "trial.json", "a.1")]
    assert names == ["a%2Fb", "%2E%2E", "%2E", "a%252Fb", "trial%2Ejson", "a.1"]


def test_real_credential_is_needed_and_is_kept_out_of_the_list(boxes, monkeypatch):
    task = boxes.task("""
        network: {allow: [api.test]}
        credentials: [{name: k, kind: openai, env: K, use_at: [api.test], real_from_env: REAL_K}]
    """)
    batch = Batch([BatchTrial(task, "true", env={"A": "a-real-value"})], boxes.folder / "out")
    with pytest.raises(BatchError, match="REAL_K is not set"):
        batch.run()
    monkeypatch.setenv("REAL_K", "a-real-value")
    with pytest.raises(BatchError, match="holds the real value of REAL_K"):
        batch.run()


def test_what_is_tied_to_this_machine_cannot_go_to_ray(boxes):
    boxes.write("data/file", "")
    task = boxes.task("""
        sandbox: {mounts: [{source: data, target: /a}, {source: data, target: /b, writable: true}]}
        mocks: [{host: mock.test, forward: "127.0.0.1:8000"}]
    """)
    (planned,) = plan([BatchTrial(task, "true")], Requirements(), boxes.folder / "out")
    mount, mock = obstacles(planned)
    assert "A writable mount cannot travel" in mount
    assert "A local server cannot travel" in mock
