"""A task's own rules are put to the judge, with no lab."""

import pytest

from tightbox.audits.analyser import run_analyser
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.readers.task import read_task
from tightbox.audits.static import decisions
from tightbox.netpolicy.paths import RequestPath
from tightbox.netpolicy.policy import Policy

DECISIONS = [each for each in ANALYSERS if each.analyse.__module__ == decisions.__name__]
RULES = """
network:
  allow:
    - {preset: model-api, host: model.test}
    - {preset: git-fetch, host: git.test, repos: [team/code]}
    - {host: db.test, ports: 5432, protocol: tcp}
    - {host: "*.docs.test", methods: GET, paths: ["/v1/*/a.json", "/é b/**"]}
    - {host: asked.test, ask: true}
    - wide.test
  deny: [{host: wide.test, methods: DELETE, severity: notice}]
"""


def not_held(task, scratch):
    results = (run_analyser(each, read_task(task), scratch) for each in DECISIONS)
    return {each.id: each for each in results if each.verdict != "held"}


def test_rules_of_every_kind_hold(trials, tmp_path):
    assert len(DECISIONS) == 7
    assert not not_held(trials.load(RULES), tmp_path)


@pytest.mark.parametrize(
    ("broken", "answer", "check"),
    [
        ("_refusal_by_rule", None, "egress.deny-rule"),
        ("readings", None, "egress.allowed"),
    ],
)
def test_a_judge_that_misreads_them_is_found(trials, tmp_path, monkeypatch, broken, answer, check):
    task = trials.load(RULES)
    if broken == "readings":
        monkeypatch.setattr(RequestPath, broken, property(lambda _: answer))
    else:
        monkeypatch.setattr(Policy, broken, lambda *_: answer)
    result = not_held(task, tmp_path)[check]
    assert result.verdict == "breached"
    assert "network." in result.detail
    assert result.findings[0].line
