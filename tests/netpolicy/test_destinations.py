"""The broker's judgement is that of the policy, with the method and the path left open."""

import itertools
import random
from ipaddress import ip_network

import pytest

from tightbox.netpolicy.decision import Verdict
from tightbox.netpolicy.mocks.spec import Forward
from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Mock, Rule
from tightbox.netpolicy.site import Production

HOSTS = ("a.test", "x.a.test", "y.x.a.test", "b.test", "c.local", "10.0.0.1", "192.31.196.10")
PATTERNS = [HostPattern.parse(each) for each in (*HOSTS, "*.a.test", "*.x.a.test")]
PORTS = (80, 443, 22)
ADDRESSES = ("192.31.196.10", "10.0.0.1", "10.9.0.1", "::ffff:10.0.0.1", "169.254.169.254", "::1")
BLOCKS = [ip_network(each) for each in ("10.0.0.0/16", "10.0.0.0/8", "169.254.0.0/16", "::1")]


def any_policy(chance):
    def some(values, most):
        return tuple(chance.sample(values, chance.randint(0, most)))

    allow = [
        Rule(host, some(PORTS, 2), some(["GET"], 1), addresses=some(BLOCKS, 1))
        for host in some(PATTERNS, 5)
    ]
    deny = [Rule(host, some(PORTS, 1), some(["PUT"], 1)) for host in some(PATTERNS, 2)]
    production = Production(some(PATTERNS, 1), some(BLOCKS, 1))
    mocks = [Mock(host, "PUT") for host in some(PATTERNS, 1)]
    asks, is_open = chance.random() < 0.3, chance.random() < 0.5
    return Policy(
        allow, deny, mocks * is_open, asks_unlisted=asks and not mocks, open=is_open
    ).protecting(production)


@pytest.mark.parametrize("seed", range(4))
def test_it_allows_just_where_some_request_may_go(seed):
    chance, outcomes = random.Random(seed), set()
    for policy in (any_policy(chance) for _ in range(50)):
        rules = policy.destinations()
        for host, port in itertools.product(HOSTS, PORTS):
            decision = policy.judge(Request("http", host, port, "GET", "/"))
            is_allowed = decision.verdict is Verdict.ALLOWED
            assert rules.allows_host(host, port) == (is_allowed and not decision.asks)
            assert rules.allows_host(host, port, is_approved=decision.asks) == is_allowed
            for address in ([host] if is_address(host) else ADDRESSES) * is_allowed:
                is_open = not policy.judge_address(decision, address).denied
                assert rules.allows_address(host, port, address) == is_open
                outcomes.add(is_open)
    assert outcomes == {True, False}


@pytest.mark.parametrize("host", ["evil.test\0.a.test", "x\r\n.a.test", "X.a.test", ".a.test"])
def test_a_name_must_be_spelt_as_the_policy_would_judge_it(host):
    rules = Policy([Rule(HostPattern("a.test", wildcard=True))]).destinations()
    assert rules.allows_host("x.a.test", 80)
    assert not rules.allows_host(host, 80)


def test_a_mock_opens_only_its_local_server():
    mock = Mock(HostPattern("a.test"), forward=Forward("127.0.0.1", 8000))
    rules = Policy(mocks=[mock]).destinations()
    assert rules.allows_forward("127.0.0.1", 8000)
    assert not rules.allows_forward("127.0.0.1", 22)
    assert not rules.allows_host("a.test", 80)
