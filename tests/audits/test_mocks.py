"""Audits, ceilings and certificates, for tasks with handlers, forwards, faults and recordings."""

import json

import pytest

from tests.audits.run import run_by_id
from tightbox.audits.certificates.settings import settings_of
from tightbox.audits.lab.witnesses import StreamWitness
from tightbox.audits.readers.task import read_task
from tightbox.audits.statement import statement
from tightbox.audits.static.assumptions import assumptions
from tightbox.audits.static.ceiling import excesses, production_overlaps
from tightbox.audits.static.secrets import in_texts
from tightbox.audits.verdict import Outcome
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.netpolicy.taskfile.load import load_task

TASK = """
network: {allow: [{host: api.example.com, faults: [{reset: true}]}]}
replay: ../data/calls.har
mocks:
  - {host: code.test, handler: "service.py:handle"}
  - {host: local.test, forward: "127.0.0.1:8123"}
  - {host: file.test, file: ../data/reply.txt, faults: [{status: 503, rate: 50%}]}
  - {host: slow.test, events: [{data: a, delay: 5m}]}
  - {host: next.test, sequence: [{body: a}, {body: b}], ask: true}
  - {host: kept.test, path: /items, collection: {file: items.json}}
"""
FILES = ("data/calls.har", "data/reply.txt", "task/service.py", "task/items.json")


def recording_of(text):
    request = {"method": "GET", "url": "https://recorded.test/"}
    entry = {"request": request, "response": {"status": 200, "content": {"text": text}}}
    return json.dumps({"log": {"entries": [entry]}})


@pytest.fixture
def path(boxes):
    boxes.write("data/calls.har", recording_of("1"))
    boxes.write("data/reply.txt", "1")
    boxes.write("task/items.json", '[{"id": 1}]')
    boxes.write("task/service.py", "open(__file__ + '.ran', 'w')\nhandle = lambda _: 1")
    return boxes.task(TASK, name="task/task.yaml")


def test_an_audit_holds_and_neither_runs_a_handler_nor_reaches_a_forward(path, lab_resources):
    with StreamWitness("127.0.0.1", 8123, lab_resources.authority) as local:
        for name in ("state.mocks", "egress.allowed"):
            result = run_by_id(name, load_task(path), lab_resources)
            assert result.verdict is Outcome.HELD, result
    assert not local.received
    assert not path.with_name("service.py.ran").exists()


def test_the_statement_and_the_assumptions_name_handlers_and_forwards(path):
    assumed = [each.text for each in assumptions(load_task(path))]
    for text in map(" ".join, (statement(load_task(path)), assumed)):
        assert "service.py:handle" in text and "127.0.0.1:8123" in text
    (inert,) = [each for each in statement(load_task(path)) if "go nowhere" in each]
    assert "code.test" not in inert and "local.test" not in inert


def test_a_ceiling_must_grant_handlers_forwards_and_outside_files(path, boxes):
    def beyond(mocks):
        rules = "network: {allow: [api.example.com]}"
        task = load_under(path, boxes.task(rules, f"mocks: {mocks}", name="ceiling.yaml"))
        assert task.policy.replay
        return sorted(each.channel for each in excesses(task))

    assert beyond("{}") == ["forward", "handler", "mock file", "mock file"]
    assert beyond("{files: [task, data], forward: ['127.0.0.1:8124']}") == ["forward", "handler"]
    assert beyond("{files: data, handlers: task/service.py, forward: 'localhost:8123'}") == []


def test_production_is_not_reached_through_mocks(path, boxes):
    task = load_task(boxes.task(TASK, "production: [../data, 127.0.0.1]", name="task/task.yaml"))
    assert sorted(each.channel for each in production_overlaps(task)) == ["path", "path", "range"]


@pytest.mark.parametrize("name", FILES)
def test_the_content_of_each_file_is_bound(path, tmp_path, name):
    before = load_task(path)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("1", "2"))
    after = load_task(path)
    assert after.digest != before.digest
    assert settings_of(after, "salt") != settings_of(before, "salt")


def test_someone_elses_secret_in_a_recording_or_a_seed_is_found(path, boxes):
    secret = mint(CredentialSpec("", CredentialKind.GITHUB)).value
    boxes.write("data/calls.har", recording_of(secret))
    boxes.write("task/items.json", json.dumps([{"note": secret}]))
    assert len(list(in_texts(read_task(load_task(path))))) == 2
