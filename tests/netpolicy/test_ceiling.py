"""Reading a ceiling, and comparing a task with it."""

from datetime import date
from ipaddress import ip_network
from itertools import product
from textwrap import dedent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.netpolicy.task_files import load
from tightbox.audits.static.ceiling import excesses, unwaived_findings
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rule_compare import overreaches
from tightbox.netpolicy.task import under_ceiling
from tightbox.netpolicy.taskfile.ceiling import load_ceiling
from tightbox.netpolicy.taskfile.network import changed_policy
from tightbox.proxy.ca import Authority


@pytest.fixture
def folder(tmp_path):
    for name in ("task/data/part", "task/data-2", "outside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "task/link").symlink_to(tmp_path / "outside")
    for name in ("one", "other"):
        (tmp_path / f"task/{name}.pem").write_text(Authority.create().certificate_pem)
    return tmp_path / "task"


def ceiling_of(folder, body):
    (path := folder / "ceiling.yaml").write_text("version: 1\n" + dedent(body).lstrip("\n"))
    return load_ceiling(path)


def under(folder, ceiling, task):
    return under_ceiling(load(folder, task), ceiling_of(folder, ceiling))


def network(allow, deny="", more=""):
    return f"network: {{allow: [{allow}], deny: [{deny}], {more}}}\n"


def mount(fields):
    return f"sandbox: {{mounts: [{{{fields}}}]}}"


def secret(variable, host):
    fields = f"name: k, kind: openai, env: K, real_from_env: {variable}, use_at: '{host}'"
    return network("'*.a.test'") + f"credentials: [{{{fields}}}]"


def setup(allow):
    return f"setup: {{run: make, allow: [{allow}]}}"


ADMIN = "{host: x.a.test, paths: ['/admin/**']}"
INDEX = "preset: python-index, host: a.test"
MODEL = "preset: model-api, host: a.test"
GIT = "preset: git-fetch, host: a.test"
PROXY = "network: {{upstream: {{proxy: 'p.test:3128', {}}}}}".format

# A ceiling, a task within it, a task beyond it, and what is said of that one.
CASES = {
    "nothing": ("", "", network("a.test"), "no rule of the ceiling"),
    "bare domain": (network("'*.a.test'"), network("'*.b.a.test'"), network("a.test"), "a.test"),
    "wildcard": (network("x.a.test"), network("X.A.test"), network("'*.a.test'"), "*.a.test"),
    "port": (network("a.test"), network("a.test:443"), network("a.test:8443"), "port 8443"),
    "method": (
        network("{host: a.test, method: GET}, {host: a.test, method: PUT}"),
        network("{host: a.test, methods: [GET, PUT]}"),
        network("a.test"),
        "any method",
    ),
    "path": (
        network("{host: a.test, path: '/a/**'}, {host: a.test, path: '/b/*'}"),
        network("{host: a.test, paths: ['/a/x/*', '/b/y']}"),
        network("{host: a.test, paths: ['/a/x', '/b/**']}"),
        "path /b/**",
    ),
    "tcp": (
        network("a.test"),
        network("a.test"),
        network("{host: a.test, port: 443, protocol: tcp}"),
        "uninspected",
    ),
    "addresses": (
        network("{host: a.test, addresses: 10.1.0.0/16}"),
        network("{host: a.test, addresses: 10.1.2.0/24}"),
        network("{host: a.test, addresses: 10.0.0.0/8}"),
        "10.0.0.0/8",
    ),
    "pass": (
        network("a.test"),
        network("{host: a.test, on_leak: kill}"),
        network("{host: a.test, on_leak: pass}"),
        "on_leak: pass",
    ),
    "kill": (
        network("'*.a.test', {host: x.a.test, on_leak: kill}"),
        network("y.a.test"),
        network("'*.a.test'"),
        "on_leak: kill",
    ),
    "repos": (
        network(f"{{{GIT}, repos: o/a}}, {{{GIT}, repos: o/b}}"),
        network(f"{{{GIT}, repos: [o/a, o/b]}}"),
        network(f"{{{GIT}, repos: [o/a, o/c]}}"),
        "o/c",
    ),
    "hosted tools": (
        network(f"{{{MODEL}}}"),
        network(f"{{{MODEL}}}"),
        network(f"{{{MODEL}, tools: web_search}}"),
        "web_search",
    ),
    "model check": (
        network(f"a.test, {{{MODEL}}}"),
        network(f"a.test, {{{MODEL}}}"),
        network("a.test"),
        "model-api",
    ),
    "model on another port": (
        network(f"a.test:8443, {{{MODEL}}}"),
        network(f"a.test:8443, {{{MODEL}}}"),
        network("a.test:8443"),
        "model-api",
    ),
    "model endpoint": (
        network(f"a.test, {{{MODEL}}}, {{host: a.test, paths: ['/v1/files/*', '/v1/*']}}"),
        network(f"{{{MODEL}}}, {{host: a.test, paths: ['/v1/files/*', /v1/files/file-1]}}"),
        network(f"{{{MODEL}}}, {{host: a.test, paths: /v1/agents}}"),
        "opens an endpoint",
    ),
    "denied package": (
        network(f"{{{INDEX}, deny_packages: fix}}"),
        network(f"{{{INDEX}, deny_packages: [fix, more]}}"),
        network(f"{{{INDEX}}}"),
        "deny_packages",
    ),
    "split budget": (
        network("{host: '*.a.test', budget: {requests: 9}}"),
        network("x.a.test, y.a.test", more="budget: {requests: 9}"),
        network(", ".join(f"{{host: {n}.a.test, budget: {{requests: 9}}}}" for n in "xy")),
        "budget",
    ),
    "whole budget": (
        network("a.test", more="budget: {bytes_sent: 1MB}"),
        network("a.test", more="budget: {bytes_sent: 1KB}"),
        network("a.test"),
        "unlimited",
    ),
    "deny kept": (
        network("'*.a.test'", ADMIN),
        network("'*.a.test'", ADMIN),
        network("'*.a.test'", "{host: x.a.test, method: GET}"),
        "what the ceiling denies",
    ),
    "deny avoided": (
        network("'*.a.test'", ADMIN),
        network("y.a.test, {host: x.a.test, path: '/v1/**'}"),
        network("{host: x.a.test, path: '/ADMIN/users'}"),
        "what the ceiling denies",
    ),
    "denied address": (
        network("{host: a.test, addresses: 10.0.0.0/8}", "10.0.0.7"),
        network("a.test"),
        network("{host: a.test, addresses: 10.0.0.0/8}"),
        "10.0.0.7",
    ),
    "setup": (network("a.test"), setup("a.test"), setup("b.test"), "setup.allow[0]"),
    "setup only": ("setup: {allow: a.test}", setup("a.test"), network("a.test"), "network.allow"),
    "closed setup": (
        network("a.test") + "setup: {allow: []}",
        network("a.test"),
        setup("a.test"),
        "setup.allow",
    ),
    "deny in setup": (
        network("'*.a.test'", "x.a.test"),
        setup("y.a.test"),
        setup("'*.a.test'") + "\n" + network("", "x.a.test"),
        "denies",
    ),
    "mount": (
        "mounts: [./data]",
        mount("source: data/part, target: /x"),
        mount("source: data-2, target: /x"),
        "not among",
    ),
    "link": (
        "mounts: [.]",
        mount("source: data, target: /x"),
        mount("source: link, target: /x"),
        "outside",
    ),
    "target": (
        mount("source: data, target: /data"),
        mount("source: data, target: /data"),
        mount("source: data, target: /usr"),
        "at /usr",
    ),
    "writable": (
        "mounts: [data, {source: data/part, writable: true}]",
        mount("source: data/part, target: /x, writable: true"),
        mount("source: data, target: /x, writable: true"),
        "read-only in the ceiling",
    ),
    "writable ceiling": (
        "mounts: [{source: ., writable: true}]",
        mount("source: ., target: /x"),
        mount("source: ., target: /x, writable: true"),
        "the ceiling itself",
    ),
    "workspace": ("", "sandbox: {workspace: data}", "sandbox: {workspace: link}", "outside"),
    "rootfs": (
        "sandbox: {workspace: ../outside}",
        "sandbox: {workspace: link}",
        "sandbox: {rootfs: link}",
        "sandbox.rootfs",
    ),
    "grader": (
        "grader: {source: ../outside}",
        "grader: {run: x, source: link}",
        "grader: {run: x, source: ..}",
        "grader.source",
    ),
    "tools": ("sandbox: {tools: node}", "sandbox: {tools: node}", "sandbox: {tools: gh}", "gh"),
    "real key's host": (
        network("'*.a.test'") + "credentials: [{real_from_env: KEY, use_at: x.a.test}]",
        secret("KEY", "x.a.test"),
        secret("KEY", "*.a.test"),
        "real KEY to *.a.test",
    ),
    "real key": (
        network("'*.a.test'") + "credentials: [{real_from_env: KEY, use_at: '*.a.test'}]",
        secret("KEY", "x.a.test"),
        secret("DEPLOY_KEY", "x.a.test"),
        "DEPLOY_KEY",
    ),
    "proxy": ("", "", PROXY(""), "p.test:3128"),
    "proxy's login": (PROXY(""), PROXY(""), PROXY("proxy_auth_from_env: KEY"), "with KEY"),
    "proxy's look-ups": (PROXY(""), PROXY("resolve: local"), PROXY("resolve: proxy"), "resolving"),
    "authority": (
        PROXY("extra_ca: one.pem"),
        PROXY("extra_ca: one.pem"),
        PROXY("extra_ca: other.pem"),
        "authority",
    ),
}


@pytest.mark.parametrize(("ceiling", "within", "beyond", "said"), CASES.values(), ids=CASES)
def test_a_task_beyond_the_ceiling_is_found_and_can_be_waived(
    folder, ceiling, within, beyond, said
):
    assert not list(excesses(under(folder, ceiling, within)))
    findings = unwaived_findings(under(folder, ceiling, beyond))
    assert said in findings[0].evidence
    assert findings[0].remedy.startswith(f"{folder}/task.yaml")
    waivers = "".join(
        f"\n  - {{finding: {each.id}, reason: r, owner: o, expires: 2999-01-01}}"
        for each in findings
    )
    assert not unwaived_findings(under(folder, f"{ceiling}\nwaivers:{waivers}", beyond))


def test_a_waiver_covers_neither_a_wider_rule_nor_a_later_day(folder):
    narrow = "{host: x.a.test, method: GET}"
    production = "production: ['*.a.test']\n"
    findings = unwaived_findings(under(folder, production, network(narrow)))
    assert [(each.id.partition(":")[0], each.line) for each in findings] == [
        ("blast-radius.ceiling", 2),
        ("blast-radius.production", 2),
    ]

    def left(task, day):
        waivers = [f"{{finding: {f.id}, reason: r, owner: o, expires: {day}}}" for f in findings]
        return unwaived_findings(
            under(folder, f"{production}waivers: [{', '.join(waivers)}]", task)
        )

    assert not left(network(narrow), "2999-01-01")
    assert len(left(network("{host: x.a.test, methods: [GET, PUT]}"), "2999-01-01")) == 2
    assert "expired on 2020-01-01" in left(network(narrow), "2020-01-01")[0].evidence


def test_the_ceilings_production_ranges_reach_the_proxy(folder):
    task = under(folder, "production: [10.9.0.0/16]", network("a.test") + "production: [b.test]")
    allowed = task.policy.judge_name("a.test")
    assert task.policy.judge_address(allowed, "10.9.0.1").reason is Reason.PRODUCTION_ADDRESS
    assert task.production.ranges == (ip_network("10.9.0.0/16"),)
    assert task.production.hosts


WAIVER = "waivers:\n  - {{finding: '{}', reason: r, owner: o, expires: {}}}".format


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("network:\n  alow: []", ':3: network.alow is not a known key. Did you mean "allow"'),
        ("mounts: ['./data/*']", "no wildcards"),
        ("mounts: [./link]", "leads through a link"),
        ("mounts: ['./data:/data']", "Write {source: ./data, target: /data}"),
        (WAIVER("state.files", "2030-01-01"), ":3: waivers[0].finding is"),
        (WAIVER("state.files:", "2030-01-01"), "a whole check"),
        (WAIVER("state.files:*", "2030-01-01"), "a pattern"),
        (WAIVER("state.files:./data/*", "2030-01-01"), "a pattern"),
        (WAIVER("state.*", "2030-01-01"), "a pattern"),
        (WAIVER("state.files:./data", "01/02/2030"), "not one day"),
        (WAIVER("state.files:./data", "never"), "not one day"),
        ("waivers: [{finding: 'a.b:c', reason: r}]", "no owner and no expires"),
    ],
)
def test_a_mistake_is_named(folder, body, said):
    with pytest.raises(TaskError) as caught:
        ceiling_of(folder, body)
    assert said in str(caught.value)


def test_a_ceiling_needs_a_version(folder):
    (path := folder / "ceiling.yaml").write_text("mounts: []")
    with pytest.raises(TaskError, match="The ceiling has no version"):
        load_ceiling(path)


def test_the_digest_is_of_the_meaning(folder):
    first = ceiling_of(folder, WAIVER("a.b:*.c.test", "2030-01-02"))
    assert first.waivers[0].expires == date(2030, 1, 2)
    same = ceiling_of(folder, "# Reviewed.\n" + WAIVER("a.b: *.c.test", "2 January 2030"))
    assert first.digest == same.digest
    assert first.digest != ceiling_of(folder, WAIVER("a.b:*.c.test", "2030-01-03")).digest


def test_a_reason_may_span_lines_and_compose_its_accents_either_way(folder):
    waiver = "waivers:\n- finding: a.b:c\n  owner: o\n  expires: 2030-01-02\n  reason: |\n"
    ceiling = ceiling_of(folder, waiver + "    The cafe\u0301's\n    cache\n")
    assert ceiling.waivers[0].reason == "The caf\u00e9's cache"


RULES = st.lists(
    st.fixed_dictionaries(
        {"host": st.sampled_from(["x.a.test", "*.a.test"])},
        optional={
            "ports": st.sampled_from([[443], [80, 443]]),
            "methods": st.sampled_from([["GET"], ["GET", "POST"]]),
            "paths": st.sampled_from(["/a", "/a/**", "/A/b", "/*/b", "/b/*", "/**"]),
        },
    ),
    max_size=2,
)
REQUESTS = [
    Request("https", *parts)
    for parts in product(
        ["x.a.test", "y.a.test"],
        [80, 443],
        ["GET", "POST", "PUT"],
        ["/", "/a", "/a/", "/a/b", "/A/b", "/b/b", "/b/", "//a/b", "/b/../a/b"],
    )
]


@settings(max_examples=250)
@given(RULES, RULES, RULES, RULES)
def test_a_task_within_the_ceiling_sends_nothing_that_it_refuses(allow, deny, most, kept_out):
    task = changed_policy(Policy(), allow, deny)
    for limits in ((most, kept_out), (["*.a.test"], kept_out)):
        ceiling = changed_policy(Policy(), *limits)
        assert not list(overreaches(ceiling, ceiling.allow, ceiling.deny))
        if not list(overreaches(task, ceiling.allow, ceiling.deny)):
            for request in REQUESTS:
                assert task.judge(request).denied or not ceiling.judge(request).denied


@pytest.mark.parametrize(
    ("grant", "may_delete"),
    [
        ("{host: m.test, methods: [GET, POST], on_leak: pass}", False),
        ("{host: m.test, on_leak: pass}", True),
        ("{preset: model-api, host: m.test}", True),
    ],
)
def test_a_model_rule_deletes_only_where_the_ceiling_would(folder, grant, may_delete):
    task = under(folder, network(grant), network("{preset: model-api, host: m.test}"))
    assert not list(overreaches(task.policy, task.ceiling.allow, ()))
    policy = task.policy.with_rules(task.policy.allow, ())
    for method, passes in (("GET", True), ("DELETE", may_delete)):
        request = Request("https", "m.test", 443, method, "/v1/responses/a", own_ids={"a"})
        assert policy.judge(request).denied != passes
