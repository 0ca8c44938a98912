"""An open network allows public hosts, and takes nothing from the rest of a task."""

import itertools
import random
from ipaddress import ip_network

import pytest

from tightbox.netpolicy.advice import Attempt
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.explain import explain_decision
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import PathPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rule_compare import open_overreaches, overreaches, widens
from tightbox.netpolicy.rules import Mock, Rule
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.taskfile.network import changed_policy

POLICY = Policy(
    [Rule(HostPattern("read.test"), methods=("GET",))],
    [Rule(HostPattern("bad.test", True), ()), Rule(HostPattern("partly.test"), (), ("POST",))],
    [Mock(HostPattern("mocked.test"), "GET")],
    open=True,
).protecting(Production((HostPattern("live.test"),)))


def request(host, port=443, method="POST", **more):
    return Request("https", host, port, method, "/", **more)


@pytest.mark.parametrize(
    ("host", "port", "reason"),
    [
        ("any.test", 443, Reason.ALLOW_RULE),
        ("cdn.example.com", 8443, Reason.ALLOW_RULE),
        ("internal.example.com", 80, Reason.ALLOW_RULE),
        ("192.31.196.10", 8080, Reason.ALLOW_RULE),
        ("read.test", 443, Reason.METHOD_NOT_LISTED),
        ("read.test", 8443, Reason.PORT_NOT_LISTED),
        ("mocked.test", 443, Reason.NO_MATCHING_MOCK),
        ("a.bad.test", 443, Reason.DENY_RULE),
        ("partly.test", 443, Reason.DENY_RULE),
        ("live.test", 443, Reason.PRODUCTION_HOST),
        *((each, 80, Reason.DIRECT_ADDRESS) for each in ("10.0.0.1", "127.0.0.1", "168.63.129.16")),
        *(
            (each, 80, Reason.HOST_NOT_LISTED)
            for each in ("db", "a.internal", "a.local", "metadata.goog", "kubernetes.default.svc")
        ),
    ],
)
def test_what_it_covers(host, port, reason):
    assert POLICY.judge(request(host, port)).reason is reason
    assert POLICY.about(host, request(host, port)).judge(request(host, port)).reason is reason


def test_a_websocket_is_allowed_and_named_for_what_allows_it():
    decision = POLICY.judge(request("any.test", method="GET", websocket=True))
    assert (decision.denied, decision.is_open, decision.rule.label) == (False, True, "network.open")


@pytest.mark.parametrize(
    ("terms", "more", "is_denied"),
    [
        ({"ports": (443,)}, {}, True),
        ({"ports": (443,)}, {"port": 80}, False),
        ({"methods": ("POST",)}, {}, True),
        ({"methods": ("POST",)}, {"method": "GET"}, False),
        ({"methods": ("POST",)}, {"method": "GET", "websocket": True}, True),
        ({"paths": (PathPattern.parse("/"),)}, {}, True),
        ({"paths": (PathPattern.parse("/admin/**"),)}, {}, False),
    ],
)
def test_no_name_gets_around_a_deny_rule_for_an_address(terms, more, is_denied):
    policy = Policy(deny=[Rule(HostPattern("192.31.196.10"), **{"ports": ()} | terms)], open=True)
    decision = policy.judge(asked := request("any.test", **more))
    for address in ("192.31.196.10", "::ffff:192.31.196.10", "64:ff9b::192.31.196.10"):
        assert policy.judge_address(decision, address).denied is is_denied
        is_dialled = policy.destinations().allows_address("any.test", asked.port, address)
        assert is_dialled is not (is_denied and "ports" in terms)
    assert not policy.judge_address(decision, "192.31.196.11").denied


def test_advice_does_not_map_the_private_network():
    attempt = Attempt("any.test", 443, request("any.test"))
    refusal = POLICY.judge_address(POLICY.judge(attempt.request), "10.1.2.3")
    text = explain_decision(refusal, POLICY, attempt)
    assert "add {host: any.test, ports: [443]} to network.allow" in text
    assert "10.1.2.3" not in text


def test_new_rules_close_it_unless_they_say_otherwise():
    assert changed_policy(POLICY, []).judge(request("any.test")).denied
    assert not changed_policy(POLICY, [], open=True).judge(request("any.test")).denied
    assert not widens(changed_policy(POLICY, ["any.test"]), POLICY)
    assert not widens(POLICY, POLICY)


HOSTS = ("a.test", "x.a.test", "b.test", "c.test", "x.internal", "192.31.196.10")
PATTERNS = [HostPattern.parse(each) for each in (*HOSTS, "*.a.test")]


def any_policy(chance):
    def some(values, most):
        return tuple(chance.sample(values, chance.randint(0, most)))

    allow = [
        Rule(host, (80, *some([22], 1)), some(["GET"], 1), addresses=some([ip_network("::1")], 1))
        for host in some(PATTERNS, 2)
    ]
    deny = [Rule(host, some([80], 1), some(["PUT"], 1)) for host in some(PATTERNS, 1)]
    return Policy(allow, deny, open=chance.random() < 0.7)


def let_out(policy):
    tried = itertools.product(HOSTS, (80, 22), ("GET", "PUT"), ("192.31.196.10", "::1"))
    return {
        (*each, address)
        for *each, address in tried
        if not policy.judge_address(policy.judge(request(*each)), address).denied
        # A name can lead to any address, and an address only to itself.
        if each[0] == address or not each[0][0].isdigit()
    }


def test_what_is_not_wider_or_beyond_a_ceiling_lets_nothing_more_out():
    chance, narrower = random.Random(0), 0
    policies = [(each := any_policy(chance), let_out(each)) for _ in range(60)]
    for (new, by_new), (old, by_old) in itertools.permutations(policies, 2):
        named = old.allow if old.open else None
        beyond = [*overreaches(new, old.allow, old.deny, named)]
        beyond += open_overreaches(new, old.deny, named)
        if not (beyond and widens(new, old)):
            assert by_new <= by_old, (vars(new), vars(old))
            narrower += new.open
    assert narrower > 20
