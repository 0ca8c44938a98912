"""Budgets, tcp rules, leak handling, upstream proxies and credentials' places of use."""

import pickle
from dataclasses import replace

import pytest

from tests.netpolicy.task_files import complaint, load
from tightbox.netpolicy.advice import Attempt
from tightbox.netpolicy.decision import OnDeny, Reason, deny
from tightbox.netpolicy.explain import explain_decision
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Budget, OnLeak, Rate, Rule
from tightbox.netpolicy.site import UpstreamProxy
from tightbox.netpolicy.urls import request_for

TCP = "{host: db.test, ports: [5432], protocol: tcp}"


def network(folder, keys):
    return load(folder, f"network: {{{keys}}}")


def key(keys, kind="openai"):
    return (
        f"network: {{allow: [api.test, {TCP}]}}\n"
        f"credentials: [{{name: k, kind: {kind}, env: K, {keys}}}]"
    )


@pytest.mark.parametrize(
    ("typed", "budget"),
    [
        ("requests: 100", Budget(requests=100)),
        ("rate: 10/s", Budget(rate=Rate(10, 1))),
        ("rate: 100 per Minute", Budget(rate=Rate(100, 60))),
        ("rate: 5 / 30s", Budget(rate=Rate(5, 30))),
        ("bytes_sent: 5MiB", Budget(bytes_sent=5 << 20)),
        ("bytes_sent: 1.5 kB", Budget(bytes_sent=1500)),
        ("bytes_sent: 2gib", Budget(bytes_sent=2 << 30)),
        ("bytes_sent: 512", Budget(bytes_sent=512)),
    ],
)
def test_a_budget_fits_a_rule_and_a_trial(tmp_path, typed, budget):
    keys = f"budget: {{{typed}}}"
    policy = network(tmp_path, f"{keys}, allow: [{{host: a.test, {keys}}}]").policy
    assert policy.budget == policy.allow[0].budget == budget
    assert budget.describe() in policy.allow[0].describe()


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ("budget: {bytes_sent: 5M}", "Write 5MB or 5MiB"),
        ("budget: {bytes_sent: 5Mb}", "bits or bytes"),
        ("budget: {bytes_sent: 1.500KB}", "thousands"),
        ("budget: {bytes_sent: '1,500'}", "not a size"),
        ("budget: {bytes_sent: 0}", "above 0"),
        ("budget: {requests: 0}", "from 1"),
        ("budget: {rate: 10}", "like 10/s"),
        ("budget: {rate: 10/0s}", "like 10/s"),
        ("budget: {}", "is empty"),
        ("idle_timeout: soon", "length of time"),
        ("upstream: {proxy: p.test}", "no port"),
        ("upstream: {proxy: 'socks5://p.test:1'}", "not supported"),
        ("upstream: {resolve: proxy}", "needs a proxy"),
        ("allow: [{host: a.test, on_leak: warn}]", "block, kill, pass"),
        ("allow: [{host: a.test:22, protocol: tcp, methods: GET}]", "reads nothing"),
        ("allow: [{host: a.test:22, protocol: tcp, on_leak: pass}]", "reads nothing"),
        ("allow: [{host: a.test:22, protocol: tcp, preset: apt-mirror}]", "reads nothing"),
        (f"allow: [{TCP}, db.test:5432]", "network.allow[1] (line 2) could not be enforced"),
        (f"allow: [{TCP}, '*.test:5432']", "could not be enforced"),
        (f"allow: [{TCP}], deny: [{{host: db.test, paths: /a}}]", "network.deny[0]"),
        (f"allow: [{TCP}], deny: [{{host: db.test, methods: PUT}}]", "network.deny[0]"),
    ],
)
def test_a_mistake_gets_advice(tmp_path, keys, advice):
    assert advice in complaint(tmp_path, f"network: {{{keys}}}")


def test_a_tcp_rule_may_not_hide_a_mock(tmp_path):
    task = f"network: {{allow: [{TCP}]}}\nmocks: [{{host: db.test:5432}}]"
    assert "mocks[0] (line 3) could not be enforced" in complaint(tmp_path, task)


@pytest.mark.parametrize(
    "task",
    [
        "network: {upstream: {proxy: 'http://me:hunter2@p.test:1'}}",
        "network: {upstream: {proxy: p.test:1, proxy_auth_from_env: 'me:hunter2'}}",
        key("use_at: api.test, real_from_env: sk-hunter2"),
    ],
)
def test_a_secret_in_the_task_is_refused_and_not_repeated(tmp_path, task):
    message = complaint(tmp_path, task)
    assert "_from_env" in message
    assert "hunter2" not in message


@pytest.mark.parametrize("proxy", ["http://P.test:3128/", "p.test:3128"])
def test_an_upstream_proxy(tmp_path, proxy):
    task = network(tmp_path, f"upstream: {{proxy: '{proxy}'}}")
    assert task.upstream_proxy == UpstreamProxy("p.test", 3128, None, False)
    task = network(tmp_path, "upstream: {proxy: p.test:1, resolve: proxy, proxy_auth_from_env: A}")
    assert task.upstream_proxy == UpstreamProxy("p.test", 1, "A", True)


def test_a_credential_names_its_places_of_use(tmp_path):
    [spec] = load(tmp_path, key("use_at: ['https://API.test'], real_from_env: UNSET")).credentials
    assert (spec.use_at, spec.real_from_env) == ((HostPattern("api.test"),), "UNSET")


@pytest.mark.parametrize(
    ("task", "advice"),
    [
        (key("real_from_env: R"), 'Add "use_at"'),
        (key("real_from_env: R, use_at: []"), 'Add "use_at"'),
        (key("use_at: other.test"), "no HTTP allow rule or mock covers"),
        (key("use_at: db.test"), "no HTTP allow rule or mock covers"),
        (key("use_at: api.test:8443"), "only the rules can limit ports"),
        (key("use_at: api.test", kind="aws"), "not sent whole in a header"),
    ],
)
def test_a_place_of_use_that_cannot_work_is_refused(tmp_path, task, advice):
    assert advice in complaint(tmp_path, task)


def test_settings_survive_a_pickle(tmp_path):
    keys = "on_deny: refuse, idle_timeout: 2m, budget: {rate: 1/s}, "
    task = network(tmp_path, keys + "allow: [{preset: git-fetch, host: a.test, repos: a/b}]")
    policy = pickle.loads(pickle.dumps(task)).policy
    assert (policy.on_deny, policy.idle_timeout) == (OnDeny.REFUSE, 120)
    assert (policy.budget, policy.allow[0]) == (task.policy.budget, task.policy.allow[0])


def test_only_keys_in_use_change_a_digest(tmp_path):
    task = """
        network:
          allow: [a.example.com]
          deny: [b.example.com]
        credentials: [{name: a, kind: github, env: A}]
    """
    first = "4fcd688933223ce080e65021f255a9dd64117b2113ccff581872f4acd5d8c5ff"
    assert load(tmp_path, task).digest == first
    rules = ("port: 1", "port: 1, protocol: tcp", "on_leak: kill", "budget: {requests: 1}")
    rules += ("ports: [80, 443]", "preset: apt-mirror", "preset: apt-mirror, deny_packages: a")
    changes = [f"allow: [{{host: a.test, {rule}}}]" for rule in rules]
    changes += ["", "on_deny: refuse", "idle_timeout: 1", "upstream: {proxy: p.test:1}"]
    assert len({network(tmp_path, keys).digest for keys in changes}) == len(changes)


def test_a_tcp_rule_passes_connections_and_never_a_request(tmp_path):
    policy = network(tmp_path, f"allow: [{TCP}, db.test]").policy
    assert policy.judge_connection("db.test", 5432).uninspected
    assert not policy.judge_connection("db.test", 443).uninspected
    request = request_for("GET", "db.test:5432")
    assert policy.judge(request).reason is Reason.PROTOCOL_NOT_ALLOWED
    mixed = Policy([*policy.allow, Rule(HostPattern("db.test"), (5432,))])
    assert not mixed.judge_connection("db.test", 5432).uninspected
    assert mixed.judge(request).denied


def test_a_deny_rule_beats_a_tcp_rule(tmp_path):
    policy = network(tmp_path, f"allow: [{TCP}], deny: [db.test]").policy
    decision = policy.judge_connection("db.test", 5432)
    assert (decision.reason, decision.uninspected) == (Reason.DENY_RULE, False)


@pytest.mark.parametrize(
    ("choices", "strictest"),
    [(["pass"], OnLeak.PASS), (["pass", "block"], OnLeak.BLOCK), (["block", "kill"], OnLeak.KILL)],
)
def test_the_strictest_matching_rule_says_what_a_leak_does(tmp_path, choices, strictest):
    rules = ", ".join(f"{{host: a.test, on_leak: {choice}}}" for choice in choices)
    policy = network(tmp_path, f"allow: [{rules}]").policy
    decision = policy.judge(request_for("GET", "a.test"))
    assert (decision.on_leak, decision.rules) == (strictest, policy.allow)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("allow: [a.test]", Reason.ALLOW_RULE),
        ("allow: [{host: a.test, method: GET}, {host: a.test, method: POST}]", Reason.ALLOW_RULE),
        ("allow: [{host: a.test, method: GET}]", Reason.METHOD_NOT_LISTED),
        ("allow: [{host: a.test, method: GET}, {host: a.test, path: /b}]", Reason.PATH_NOT_LISTED),
        ("allow: [a.test], deny: [{host: a.test, method: POST}]", Reason.DENY_RULE),
        ("allow: [{host: a.test, preset: npm-registry}]", Reason.OUTSIDE_PRESET),
    ],
)
def test_a_websocket_needs_get_and_post(tmp_path, keys, reason):
    policy = network(tmp_path, keys).policy
    request = request_for("GET", "wss://a.test/feed")
    assert policy.judge(request).reason is reason
    assert not policy.judge(replace(request, websocket=False)).denied


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_words_that_are_safe_to_show(reason):
    text = explain_decision(
        replace(deny(reason), detail="\x1b[2J"), Policy(), Attempt("a.test", 443)
    )
    assert "(\\x1b[2J)" in text


def test_a_decomposed_accent_gives_the_same_credential_name(tmp_path):
    [spec] = load(tmp_path, "credentials: [{name: cle\u0301, kind: github, env: A}]").credentials
    assert spec.name == "cl\u00e9"
