"""The shared decision of a host that is allowed whole is the one that its rules would give."""

from tests.netpolicy.test_index import HOSTS, Maker, read
from tightbox.netpolicy import policy as module
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.taskfile.network import read_allow_rule, read_deny_rule


def mostly_open(make):
    allow = make.rules(read_allow_rule, 0, 0, 1)
    for number in range(make.randint(1, 4)):
        terms = make.some(0.3, ports=[443, 81], on_leak="kill", addresses=["10.0.0.0/8"])
        terms |= make.some(0.05, ask=True, methods=["GET"], protocol="tcp", preset="model-api")
        allow.append(read(read_allow_rule, {"host": make.choice(HOSTS)} | terms, f"open{number}"))
    mocks = make.mock(make.pattern(), "mock") if make.random() < 0.2 else ()
    policy = Policy(filter(None, allow), make.rules(read_deny_rule, 0, 0, 0, 2), mocks)
    production = Production(hosts=(HostPattern("a.test"),))
    return policy.protecting(production) if make.random() < 0.1 else policy


def test_the_shared_decision_changes_no_answer(monkeypatch):
    make = Maker(1)
    cases = [(p, make.request()) for p in (mostly_open(make) for _ in range(200)) for _ in range(8)]
    answers = [policy.judge(request) for policy, request in cases]
    shared = [a for a, (p, request) in zip(answers, cases, strict=True) if a is p.judge(request)]
    assert 200 < len(shared) < 1400
    monkeypatch.setattr(module, "_open_ports", lambda _: {})
    assert [policy.judge(request) for policy, request in cases] == answers
