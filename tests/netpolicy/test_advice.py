"""Advice holds for any mixture of rules and requests. The proxy's tests have real trials."""

import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from tests.lab.advice import body_of, followed
from tests.netpolicy.task_files import load
from tests.proxy.conformance.test_advice import explain
from tightbox.inspect.rules import chosen_policy
from tightbox.netpolicy.advice import Attempt
from tightbox.netpolicy.decision import Reason, deny
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.explain import caveat_for, explain_decision
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.taskfile.network import changed_policy, conflicts_with_tcp_rules
from tightbox.sandboxes.compose.to_task import load_compose

HOSTS = ["a.b.test"] * 12 + ["null", "no", "1e3.test", "10.1.2.3", "169.254.169.254", "2001:db8::1"]
METHODS = ["GET"] * 4 + ["POST", "POST", "PUT", "get", "GETT", "NULL", "NO", "M-SEARCH", "A#'", "*"]
PATHS = ["/a", "/a/b", "/bad", "/v1/messages", "/v1/responses", "/v1/files", "/", "/a%2fb", "/a//b"]
PATHS += ["/a/../c", "/*", "/a,/b", "/a;b", "/\"]}:'#", "/%00", "/\xe9", "/" + "long" * 300]
ALLOW = [
    {},
    {"ports": [8443]},
    {"ports": [80], "methods": ["GET"]},
    {"methods": ["GET", "PUT"], "paths": ["/a/**"]},
    {"paths": ["/c"], "addresses": ["10.0.0.0/8"]},
    {"ports": [80], "protocol": "tcp"},
    {"preset": "model-api"},
    {"preset": "npm-registry", "deny_packages": ["bad"]},
]
DENY = [{}, {"ports": [8443]}, {"methods": ["POST"]}, {"paths": ["/a/**"]}]
MOCKS = [{"path": "/a"}, {"method": "POST"}]


def any_task(chance):
    def some(shapes, most):
        hosts = ["a.b.test", "a.b.test", "*.b.test"]
        picked = chance.sample(shapes, chance.choice(most))
        return [{"host": chance.choice(hosts), **shape} for shape in picked]

    return {
        "network": {"allow": some(ALLOW, (0, 1, 1, 2, 3)), "deny": some(DENY, (0, 0, 0, 1, 2))},
        "mocks": some(MOCKS, (0, 0, 0, 1)),
        "production": chance.choice([[]] * 9 + [["a.b.test", "10.1.0.0/16"]]),
    }


def any_attempt(chance):
    host, port = chance.choice(HOSTS), chance.choice([80, 443, 443, 8443, 22])
    kind = chance.choice(["plain"] * 4 + ["tcp", "websocket", "override"])
    method = "GET" if kind == "websocket" else chance.choice(METHODS)
    request = Request("https", host, port, method, chance.choice(PATHS), kind == "websocket")
    overrides = ("DELETE",) if kind == "override" else ()
    return Attempt(host, port, None if kind == "tcp" else request, overrides)


def advice_on(policy, attempt, caveat=""):
    return explain_decision(attempt.judged_by(policy), policy, attempt, caveat)


def passes(policy, attempt):
    """By the policy alone, so that the judge of the advice is not the one that made it."""
    if policy.judge_connection(attempt.host, attempt.port).uninspected:
        return True
    methods = (attempt.request.method, *attempt.overrides) if attempt.request else ()
    decisions = [policy.judge(replace(attempt.request, method=each)) for each in methods]
    return bool(decisions) and not any(each.denied for each in decisions)


def widest_rule_helps(policy, attempt):
    rule = {"host": attempt.host, "ports": [attempt.port]}
    rule |= {} if attempt.request else {"protocol": "tcp"}
    try:
        [added] = changed_policy(policy, [rule]).allow
    except TaskError:
        return False
    policy = policy.with_rules([*policy.allow, added], policy.deny)
    return not (any(conflicts_with_tcp_rules(policy)) or attempt.judged_by(policy).denied)


def test_advice_works_or_says_that_nothing_would(tmp_path):
    chance, cured = random.Random(15), Counter()
    for _ in range(150):
        task = any_task(chance)
        try:
            policy = load(tmp_path, body_of(task)).policy
        except TaskError:
            continue
        for attempt in (any_attempt(chance) for _ in range(6)):
            if not (decision := attempt.judged_by(policy)).denied:
                continue
            text = advice_on(policy, attempt)
            story = f"{task}\n{attempt}\n{text}"
            if (edited := followed(task, text)) == task:
                assert re.search(r"[Nn]o (tcp )?rule can|Send ", text), story
                if "Send " not in text and ":" not in attempt.host:
                    assert not widest_rule_helps(policy, attempt), story
                continue
            after = load(tmp_path, body_of(edited)).policy
            if "A rule is not enough" in text:
                # What is left is the client's to change, and the text has said how.
                assert advice_on(after, attempt) in text, story
            else:
                assert passes(after, attempt), story
                cured[decision.reason] += 1
    assert len(cured) >= 9, cured


GET = Attempt("a.test", 443, Request("https", "a.test", 443, "GET", "/"))


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (Attempt("169.254.169.254", 80), "No rule can name"),
        (Attempt("2001:db8::1", 80), "no IPv6 route"),
        (replace(GET, fault=Reason.TUNNEL), "with no proxy setting"),
    ],
)
def test_no_rule_is_advised_that_would_be_in_vain(tmp_path, attempt, words):
    policy = load(tmp_path, "").policy
    text = explain_decision(policy.judge_connection(attempt.host, 80), policy, attempt)
    assert words in text
    assert "{" not in text


@pytest.mark.parametrize(
    ("host", "address", "words"),
    [
        ("a.test", "fd00::5", 'add ["fd00::5"] to addresses'),
        ("a.test", "169.254.169.254", "No rule can open"),
        ("*.test", "10.1.2.3", "add the address in its event"),
    ],
)
def test_a_private_address_is_named_only_for_a_host_that_the_task_chose(
    tmp_path, host, address, words
):
    name = host.replace("test", "b.test")
    policy = load(tmp_path, f"network: {{allow: ['{name}']}}").policy
    request = replace(GET.request, host="a.b.test")
    refusal = policy.judge_address(policy.judge(request), address)
    text = explain_decision(refusal, policy, Attempt("a.b.test", 443, request))
    assert words in text
    assert (address in text) == (address in words)


def test_a_stalled_head_is_not_blamed_on_the_idle_timeout(tmp_path):
    attempt = replace(GET, fault=Reason.TOO_SLOW)
    text = explain_decision(deny(Reason.TOO_SLOW), load(tmp_path, "").policy, attempt)
    assert text.endswith("Send the request with no pause.")


@pytest.mark.parametrize("service", [{}, {"network_mode": "none"}])
def test_a_compose_task_is_told_where_its_rules_go(tmp_path, service):
    def loaded(content):
        (tmp_path / "compose.yaml").write_text(body_of(content))
        return load_compose(tmp_path / "compose.yaml")

    file = {"services": {"default": {"image": "a", **service}}}
    task = loaded(file)
    text = advice_on(task.policy, GET, caveat_for(task))
    file = followed(file, text)
    if 'remove "network_mode: none"' in text:
        del file["services"]["default"]["network_mode"]
    assert passes(loaded(file).policy, GET)


def test_a_sample_that_chose_its_rules_is_told_to_change_those(tmp_path):
    task = load(tmp_path, "")
    policy = chosen_policy(task, {"tightbox": {"allow": []}}, is_certified=False)
    assert advice_on(policy, GET).endswith(' to the sample\'s metadata["tightbox"]["allow"].')
    assert advice_on(task.policy, GET).endswith(" to network.allow.")


@pytest.mark.parametrize(("host", "is_beyond"), [("a.test", False), ("b.test", True)])
def test_explain_says_whether_the_ceiling_permits_the_advised_rule(tmp_path, host, is_beyond):
    (ceiling := tmp_path / "ceiling.yaml").write_text("version: 1\nnetwork: {allow: [a.test]}")
    text = explain(load(tmp_path, "").path, "GET", host, "--policy", ceiling)
    assert "ceiling must permit that too" in text
    assert ("that rule goes beyond" in text) == is_beyond
