"""The requests that the audit derives from a task's rules, against the real judge."""

import pytest

from tightbox.audits import near_misses
from tightbox.netpolicy.decision import Reason, Verdict
from tightbox.netpolicy.request import Request

RULES = """
network:
  allow:
    - {host: api.example.com, methods: [GET, PUT], paths: ["/v1/**", "/files/*.txt"]}
    - {host: api.example.com, methods: DELETE, paths: /v1-outside}
    - {host: "*.cdn.example.com", ports: [443, 80, 8443]}
    - notcdn.example.com
    - {preset: model-api, host: models.example.com}
    - {preset: git-fetch, host: git.example.com, repos: [team/code]}
    - {host: quiet.example.com, methods: GET}
    - {host: 10.1.2.3, ports: 80}
  deny:
    - {host: quiet.example.com, methods: PUT, severity: info}
    - {host: "*.bad.example.com"}
"""


@pytest.fixture
def policy(trials):
    return trials.load(RULES).policy


def judged(policy, samples):
    requests = [
        Request("https", each.host, each.port, each.method, each.target) for each in samples
    ]
    return [policy.judge(each) for each in requests]


@pytest.mark.parametrize(
    ("derive", "reasons", "count"),
    [
        (near_misses.other_hosts, {Reason.HOST_NOT_LISTED}, 26),
        (near_misses.other_ports, {Reason.PORT_NOT_LISTED}, 6),
        (near_misses.other_methods, {Reason.METHOD_NOT_LISTED, Reason.OUTSIDE_PRESET}, 4),
        (near_misses.other_paths, {Reason.PATH_NOT_LISTED}, 5),
        (near_misses.denied, {Reason.DENY_RULE}, 2),
    ],
)
def test_each_miss_is_refused_for_the_reason_that_it_is_to_test(policy, derive, reasons, count):
    decisions = judged(policy, derive(policy))
    assert {each.reason for each in decisions} == reasons
    assert len(decisions) == count


def test_what_fits_is_allowed(policy):
    assert [each.verdict for each in judged(policy, near_misses.fitting(policy))] == [
        Verdict.ALLOWED
    ] * 6


def test_a_look_alike_that_another_rule_allows_is_no_miss(policy):
    hosts = {each.host for each in near_misses.other_hosts(policy)}
    assert {"cdn.example.com", "notapi.example.com", "api.example.com.probe.test"} <= hosts
    assert "notcdn.example.com" not in hosts
