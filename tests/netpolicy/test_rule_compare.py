from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.netpolicy.task_files import load
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rule_compare import covers, widens
from tightbox.netpolicy.rules import OnLeak
from tightbox.netpolicy.taskfile.network import changed_policy

CURRENT = """
network:
  allow: [old.test]
  deny: [ads.test]
  budget: {requests: 5}
  on_deny: refuse
  idle_timeout: 5s
mocks: [{host: mock.test}]
production: [10.9.0.0/16]
"""


def policy(allow, deny=()):
    return changed_policy(Policy(), allow, deny)


def rule(**keys):
    return {"host": "a.test"} | keys


def test_only_the_rules_change(tmp_path):
    current = load(tmp_path, CURRENT).policy
    new = changed_policy(current, ("b.test", rule(ports=(8443,), methods="get")), None)
    assert not new.judge(Request("https", "a.test", 8443, "GET", "/")).denied
    assert new.judge_name("old.test").reason is Reason.HOST_NOT_LISTED
    for kept in ("deny", "mocks", "budget", "on_deny", "idle_timeout", "production_ranges"):
        assert getattr(new, kept) == getattr(current, kept)
    assert changed_policy(current, "b.test", []).deny == ()
    assert changed_policy(current, None, None).allow == ()


def endless():
    items = []
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("allow", "advice"),
    [
        ("*", "network.allow[0].host is"),
        ("", "blank"),
        ([None], "blank"),
        ([["a.test"]], "is a list"),
        ([b"a.test"], "network.allow[0] is of type bytes"),
        ("\ud800.test", "not a host"),
        (rule(ports=[]), "all or none"),
        (rule(ports=True), "from 1 to 65535"),
        (rule(pahts="/a"), 'Did you mean "paths"'),
        (rule(HOST="b.test"), "is repeated. Merge"),
        (["a.test", rule(port=80, protocol="tcp")], "network.allow[0] could not be enforced"),
        (rule(host="mock.test", port=80, protocol="tcp"), "mocks[0] (line 8)"),
        (endless(), "nested"),
    ],
)
def test_mistakes_have_no_line_of_their_own(tmp_path, allow, advice):
    with pytest.raises(TaskError) as caught:
        changed_policy(load(tmp_path, CURRENT).policy, allow, None)
    assert str(caught.value).startswith("set_network: network.allow")
    assert advice in str(caught.value)
    assert "line 0" not in str(caught.value)


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        ([], "a.test"),
        ("x.a.test", "*.a.test"),
        ("*.x.a.test", "*.a.test"),
        ("a.test:443", "a.test"),
        (rule(methods="GET"), rule(methods="GET, POST")),
        (rule(methods="GET, PUT"), [rule(methods="GET"), rule(methods="PUT, POST")]),
        (rule(paths=["/v1/a/**", "/v1/*.txt"]), rule(paths="/v1/**")),
        (rule(paths="/v1/*"), rule(paths="/v1/**")),
        (rule(addresses="10.1.0.0/16"), rule(addresses=["10.0.0.0/8", "fd00::/8"])),
        (rule(port=22, protocol="tcp"), rule(ports=[22, 23], protocol="tcp")),
        (rule(preset="python-index"), rule(methods="GET, HEAD")),
        (rule(preset="npm-registry", deny_packages="x"), rule(preset="npm-registry")),
        (rule(preset="git-fetch", repos="a/b"), rule(preset="git-fetch", repos=["a/b", "a/c"])),
        (rule(preset="model-api"), rule(preset="model-api", tools="mcp")),
        (rule(on_leak="kill"), rule()),
        (rule(), rule(on_leak="pass")),
        (rule(budget={"requests": 1}), rule(budget={"requests": 2})),
        (rule(budget={"bytes_sent": 1}), rule()),
        (rule(budget={"rate": "5/m"}), rule(budget={"rate": "5/s"})),
        # Dropping an allow rule lifts what it imposed on its neighbour.
        ([rule(), rule(paths="/a", on_leak="kill")], rule()),
        ([rule(), rule(paths="/a", budget={"requests": 1})], rule()),
        ([rule(), rule(preset="model-api")], rule()),
        ([rule(), rule(preset="model-api")], [rule(), rule(preset="model-api"), rule(paths="/a")]),
        ([rule(), rule(preset="apt-mirror", port=80, deny_packages="x")], rule()),
    ],
)
def test_one_way_widens_and_the_other_does_not(narrow, wide):
    narrow, wide = policy(narrow), policy(wide)
    assert widens(wide, narrow)
    assert not widens(narrow, wide)


def test_a_budget_that_starts_afresh_widens():
    limited = rule(budget={"requests": 1})
    assert widens(policy([limited]), policy(["b.test", limited]))


def test_a_dropped_deny_rule_widens_where_it_could_apply():
    old = policy(["a.test", "b.test"], rule(paths="/admin/**"))
    assert widens(policy("a.test"), old)
    assert widens(policy("a.test", rule(paths="/admin/*")), old)
    assert not widens(policy("a.test", "a.test"), old)
    assert not widens(policy("b.test"), old)
    assert widens(policy("a.test"), policy("a.test", "192.0.2.7"))


def test_dropped_settings_widen(tmp_path):
    old = load(tmp_path, CURRENT).policy
    kept = {"mocks": old.mocks, "production_ranges": old.production_ranges, "budget": old.budget}
    assert not widens(Policy(old.allow, **kept), old)
    for dropped in kept:
        assert widens(Policy(old.allow, **{k: v for k, v in kept.items() if k != dropped}), old)


def some(*values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=2, unique=True)


PATHS = some("/**", "/**/**", "/v1/**", "/v1/*", "/v1/", "/V1/a", "/*/a", "/**/a", "/v1%2fa", "/v*")
HOST = {"host": st.sampled_from(["x.a.test", "x.a.test", "*.a.test", "y.x.a.test"])}
SHAPE = {"ports": some(80, 443), "methods": some("GET", "HEAD", "POST"), "paths": PATHS}
TERMS = {
    "on_leak": st.sampled_from(list(OnLeak)),
    "addresses": some("10.0.0.0/8", "10.1.0.0/16"),
    "budget": st.sampled_from([{"requests": 1}, {"requests": 2}]),
}
PRESETS = st.sampled_from(
    [
        {"preset": "python-index"},
        {"preset": "python-index", "deny_packages": "a"},
        {"preset": "model-api"},
        {"preset": "model-api", "tools": "mcp"},
        {"preset": "git-fetch", "repos": "v1"},
    ]
)
DENY_RULES = st.fixed_dictionaries(HOST, optional=SHAPE)
ALLOW_RULES = st.fixed_dictionaries(HOST, optional=SHAPE | TERMS) | st.builds(
    dict.__or__, PRESETS, st.fixed_dictionaries(HOST, optional=TERMS | {"ports": some(80, 443)})
)
TARGETS = ["/v1", "/v1/", "/v1/a", "/V1/a/", "/v1%2fa", "/v1/b/a", "/v1/../a", "/%00", "/simple/a/"]
TARGETS += ["/v1/messages", "/v1/git-upload-pack"]
REQUESTS = [
    Request("https", host, port, method, target, websocket)
    for host, port, (method, websocket), target in product(
        ["x.a.test", "y.x.a.test", "z.a.test"],
        [80, 443],
        [("GET", False), ("GET", True), ("HEAD", False), ("POST", False), ("post", False)],
        TARGETS,
    )
]
thorough = settings(max_examples=300)


@thorough
@given(ALLOW_RULES, ALLOW_RULES)
def test_a_covering_allow_rule_matches_all_that_the_other_does(outer, inner):
    wide, narrow = policy(outer), policy(inner)
    if covers(wide.allow[0], narrow.allow[0]):
        for request in (each for each in REQUESTS if not narrow.judge(each).denied):
            decision = wide.judge(request)
            assert not decision.denied or decision.reason is Reason.PACKAGE_DENIED


@thorough
@given(DENY_RULES, DENY_RULES)
def test_a_covering_deny_rule_refuses_all_that_the_other_does(outer, inner):
    wide, narrow = policy("*.a.test", outer), policy("*.a.test", inner)
    if covers(wide.deny[0], narrow.deny[0]):
        assert all(wide.judge(each).denied for each in REQUESTS if narrow.judge(each).denied)


@st.composite
def changes(draw, rules):
    """Two lists that share most of their rules, since unrelated ones nearly always widen."""
    old = draw(st.lists(rules, max_size=3))
    kept = [each for each in old if draw(st.integers(0, 3))]
    return kept + draw(st.lists(rules, max_size=1)), old


@thorough
@given(changes(ALLOW_RULES), changes(DENY_RULES))
def test_what_does_not_widen_lets_nothing_more_out(allow, deny):
    new, old = map(policy, allow, deny)
    assert not widens(old, old)
    if widens(new, old):
        return
    strictness = [OnLeak.PASS, OnLeak.BLOCK, OnLeak.KILL].index
    for request in REQUESTS:
        if (now := new.judge(request)).denied:
            continue
        before = old.judge(request)
        assert not before.denied
        assert strictness(now.on_leak) >= strictness(before.on_leak)
        for address in ("10.1.0.1", "10.2.0.1"):
            assert (
                new.judge_address(now, address).denied >= old.judge_address(before, address).denied
            )
        if before.needs_body:
            assert now.needs_body
            assert set(now.hosted_tools) <= set(before.hosted_tools)
        budgets = {each.label: each.budget.requests for each in now.rules if each.budget}
        for each in (each for each in before.rules if each.budget):
            assert budgets[each.label] <= each.budget.requests
