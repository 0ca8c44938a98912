"""The index changes no answer, and the work for one answer does not grow with the rules."""

import json
import random
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.netpolicy import pairwise
from tightbox.audits import near_misses
from tightbox.audits.static.rules import subject_of, writes
from tightbox.netpolicy import paths
from tightbox.netpolicy.advice import Attempt, remedy_for
from tightbox.netpolicy.index import entries
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rule_compare import overreaches, widens
from tightbox.netpolicy.taskfile.mocks import read_mocks
from tightbox.netpolicy.taskfile.network import read_allow_rule, read_deny_rule
from tightbox.netpolicy.taskfile.nodes import Source, node_of

HOSTS = [*["a.test"] * 6, "*.a.test", "x.a.test", "*.x.a.test", "192.0.2.1"]
SEGMENTS = ["a", "b", "B", "c.", "a%2Fb", "o", "p"]
BODIES = [{"a": 1}, {"a": True}, {"a": [1, 2]}, {"a": [{"b": "x"}]}, {"a": 1, "b": None}, {"a": {}}]
PRESETS = [
    {"preset": "git-fetch", "repos": ["o/p"]},
    {"preset": "git-fetch", "repos": ["o/a", "a/b"]},
    {"preset": "model-api"},
    {"preset": "python-index", "deny_packages": ["a"]},
]
TARGETS = ["/a", "/a", "/o/p.git/git-upload-pack", "/simple/a/", "/v1/messages"]


def read(reader, keys, label="rule"):
    """None for what no task may hold."""
    source, value = Source(Path()), None
    with source.collect_errors():
        value = reader(node_of(keys, source, label))
    return None if source.problems else value


class Maker(random.Random):
    def some(self, chance, **keys):
        return {key: value for key, value in keys.items() if self.random() < chance}

    def path(self, *more):
        return "/" + "/".join(self.choices([*SEGMENTS, *more], k=self.randint(0, 3)))

    def pattern(self):
        return self.path("*", "a*", "*b", "**")

    def rule(self, reader, label):
        keys = {"host": self.choice(HOSTS)} | self.some(0.3, ports=self.sample([80, 443, 81], 2))
        if reader is read_allow_rule and self.random() < 0.15:
            keys |= self.choice(PRESETS)
        else:
            keys |= self.some(0.95, paths=[self.pattern() for _ in range(self.choice([1, 1, 2]))])
            keys |= self.some(0.1, paths=[self.pattern() for _ in range(12)])
            keys |= self.some(0.5, methods=self.sample(["GET", "POST", "PUT"], self.randint(1, 2)))
        if reader is read_deny_rule:
            return read(reader, keys | self.some(0.3, severity="info"), label)
        terms = {"on_leak": self.choice(["kill", "pass"]), "ask": True, "addresses": ["10.0.0.0/8"]}
        terms["budget"] = {"requests": self.randint(1, 2)}
        return read(reader, keys | self.some(0.12, **terms), label)

    def rules(self, reader, *counts):
        made = (self.rule(reader, f"rule[{n}]") for n in range(self.choice(counts)))
        return list(filter(None, made))

    def mock(self, path, label):
        query, headers = {self.choice("qz"): self.choice("12*")}, {"h": self.choice(["1", "2*"])}
        keys = {"host": self.choice(HOSTS), "path": path}
        keys |= self.some(0.15, method="POST", ask=True, require_credential=self.choice("kl"))
        if match := self.some(0.6, query=query, headers=headers, json=self.choice(BODIES)):
            keys["match"] = match
        return read(read_mocks, [keys], label) or ()

    def policy(self):
        patterns = self.choice([[], ["/a"] * 40, [self.pattern() for _ in range(40)]])
        mocks = [each for n, path in enumerate(patterns) for each in self.mock(path, f"mock{n}")]
        return Policy(self.rules(read_allow_rule, 3, 30), self.rules(read_deny_rule, 0, 25), mocks)

    def request(self):
        target = self.choice([self.path("..", "", "%00", "ab"), self.choice(TARGETS)])
        body = self.choice([None, b"", b"x", *[json.dumps(self.choice(BODIES)).encode()] * 3])
        return Request(
            "https",
            self.choice([*["a.test"] * 5, "x.a.test", "y.x.a.test", "b.test"]),
            self.choice([443, 443, 443, 81, 22]),
            self.choice(["GET", "POST", "PUT"]),
            target + self.choice(["", "?q=1", "?q=2&z=1", "?Q=1"]),
            has_body=body != b"",
            body=body or None,
            headers=((b"H", self.choice([b"1", b"22"])),),
        )

    def edited(self, policy):
        allow = [each for each in policy.allow if self.random() < 0.97]
        for n, other in enumerate(self.rules(read_allow_rule, 0, 1, 2)[: len(allow)]):
            key = self.choice(["budget", "on_leak", "ask", "ports"])
            allow[n] = replace(allow[n], **{key: getattr(other, key)})
        return policy.with_rules(allow, (each for each in policy.deny if self.random() < 0.97))


def answers(policy, request):
    host, port, decision = request.host, request.port, policy.judge(request)
    return (
        decision,
        policy.judge_name(host),
        policy.judge_connection(host, port),
        set(policy.credentials_required(host, port)),
        decision.denied and remedy_for(decision, policy, Attempt(host, port, request)),
    )


@pytest.mark.parametrize("seed", range(20))
def test_requests_are_judged_as_if_every_entry_were_tried(seed, monkeypatch):
    maker = Maker(seed)
    policy, requests = maker.policy(), [maker.request() for _ in range(25)]
    found = [answers(policy, each) for each in requests]
    monkeypatch.setattr(entries, "FEW", 10**6)
    monkeypatch.setattr(entries, "_kind", id)
    monkeypatch.setattr(paths, "near", lambda patterns, _: patterns)
    plain = Policy(*map(list, (policy.allow, policy.deny, policy.mocks)))
    assert found == [answers(plain, each) for each in requests]


@pytest.mark.parametrize("seed", range(10))
def test_rules_compare_as_they_do_pair_by_pair(seed, monkeypatch):
    maker = Maker(seed)
    policy = Policy(maker.rules(read_allow_rule, 3, 15), maker.rules(read_deny_rule, 0, 10))
    allow = [*maker.rules(read_allow_rule, 10), *policy.allow[::2]]
    deny = [*maker.rules(read_deny_rule, 3), *policy.deny[:2]]
    edits = [maker.edited(policy) for _ in range(4)]
    pairs = [pair for each in edits for pair in ((each, policy), (policy, each))]
    found = list(overreaches(policy, allow, deny)), [widens(*each) for each in pairs]
    monkeypatch.setattr(paths, "near", lambda patterns, _: patterns)
    assert found[0] == list(pairwise.overreaches(policy, allow, deny))
    assert found[1] == [pairwise.widens(*each) for each in pairs]


def calls_in(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def many(reader, shape, count):
    made = [read(reader, {"host": "a.test"} | shape(n), f"entry[{n}]") for n in range(count)]
    assert all(made)
    return made


def read_mock(node):
    return read_mocks(replace(node, value=[node], is_mapping=False))[0]


PATHS = {
    "plain": lambda n: {"path": f"/items/{n}"},
    "after a star": lambda n: {"path": f"/*/{n}/**"},
    "after two stars": lambda n: {"path": f"/**/{n}-*.txt"},
    "by port": lambda n: {"path": "/items/*", "port": 1000 + n},
}
MATCHES = {
    "by query": lambda n: {"match": {"query": {"all": "1", "id": str(n)}}},
    "by header": lambda n: {"match": {"headers": {"id": str(n)}}},
    "by JSON": lambda n: {"match": {"json": {"all": 1, "items": [{"id": n}]}}},
}
REPOS = {"by repository": lambda n: {"preset": "git-fetch", "repos": [f"org/{n}"]}}
SHAPES = PATHS | MATCHES | REPOS


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        *(("allow", each) for each in PATHS | REPOS),
        *(("deny", each) for each in PATHS),
        *(("mocks", each) for each in PATHS | MATCHES),
    ],
)
def test_a_request_and_its_advice_cost_the_same_among_more_entries(key, shape):
    reader = {"allow": read_allow_rule, "deny": read_deny_rule, "mocks": read_mock}[key]
    made = many(reader, SHAPES[shape], 120)
    sent = Request("https", "a.test", 443, "POST", "/", has_body=True, body=b'{"all": 1}')
    requests = [replace(sent, target=each) for each in ("/items/15", "/none?all=1", "/%00")]

    def cost(count):
        policy = Policy(**{key: made[:count]})

        def work():
            return [answers(policy, each) for each in requests]

        work()
        return calls_in(work)

    assert cost(120) < 1.1 * cost(20)


@pytest.mark.parametrize("terms", [{}, {"budget": {"requests": 5}, "on_leak": "kill"}])
@pytest.mark.parametrize("shape", [*PATHS, *REPOS, "in one rule"])
def test_comparing_rules_costs_in_proportion_to_their_number(shape, terms):
    def cost(count):
        if shape == "in one rule":
            paths = [f"/items/{n}" for n in range(count)]
            allow = many(read_allow_rule, lambda _: {"paths": paths} | terms, 1)
        else:
            allow = many(read_allow_rule, lambda n: SHAPES[shape](n) | terms, count)
        deny = many(read_deny_rule, lambda n: {"path": f"/private/{n}"}, count)
        policy = Policy(allow, deny)

        def work():
            assert not list(overreaches(policy, allow, deny))
            assert not widens(Policy(allow, deny), policy)
            assert list(near_misses.fitting(Policy(allow)))
            for rule in allow:
                assert subject_of(rule, policy.deny)
                assert writes(rule, rule.host, policy.deny) == (not rule.preset)

        return calls_in(work)

    assert cost(60) < 4.4 * cost(15)
