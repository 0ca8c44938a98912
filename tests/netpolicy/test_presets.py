import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.netpolicy.task_files import complaint, load
from tightbox.netpolicy.decision import Package, Reason
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import OnLeak, Rule
from tightbox.netpolicy.severity import Severity

TASK = """
network:
  allow:
    - {preset: python-index, host: py.test, deny_packages: [Bad_Pkg]}
    - {preset: npm-registry, host: npm.test, deny_packages: [bad, "@org/worse"]}
    - {preset: apt-mirror, host: apt.test, deny_packages: [bad++]}
    - {preset: cargo-registry, host: cargo.test, deny_packages: [bad_crate]}
    - {preset: git-fetch, host: git.test, repos: [org/project.git]}
    - {preset: model-api, host: model.test}
    - {preset: model-api, host: search.test, tools: [web-search, url_inputs, new_tool]}
"""
FETCH = "info/refs?service=git-upload-pack"


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return load(tmp_path_factory.mktemp("presets"), TASK).policy


def request(line, **fields):
    method, url = line.split(" ", 1) if " " in line else ("GET", line)
    host, _, target = url.partition("/")
    return Request("https", f"{host}.test", 443, method, f"/{target}", **fields)


def opened(policy, host):
    return Policy([*policy.allow, Rule(HostPattern(f"{host}.test"))], policy.deny, policy.mocks)


def judge_body(policy, body, line="POST model/v1/responses"):
    decision = policy.judge(request(line, has_body=True))
    assert decision.needs_body
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return policy.judge_body(decision, body)


@pytest.mark.parametrize(
    ("line", "package"),
    [
        ("py/simple/", None),
        ("py/repo/simple/Good_Pkg/", Package("good-pkg")),
        ("py/simple/bad-pkg-extras/", Package("bad-pkg-extras")),
        ("HEAD py/ab/cd/good-1.0%2Bcpu-py3-none-any.whl?sig=1", Package("good", "1.0+cpu")),
        ("py/f/good-1.0-py3-none-any.whl.metadata", Package("good", "1.0")),
        ("py/f/bad-pkg-2fa-1.0.tar.gz", Package("bad-pkg-2fa", "1.0")),
        ("py/pypi/good/1.0/json", Package("good", "1.0")),
        ("npm/good", Package("good")),
        ("npm/prefix/@org%2fbad", Package("@org/bad")),
        ("npm/@org/bad/-/bad-1.0.0-rc.1.tgz", Package("@org/bad", "1.0.0-rc.1")),
        ("npm/worse/1.2.3", Package("worse", "1.2.3")),
        ("npm/-/ping", None),
        ("apt/debian/dists/stable/InRelease", None),
        ("apt/debian/dists/stable/main/binary-amd64/by-hash/SHA256/" + "a" * 64, None),
        ("apt/flat/./Packages.xz", None),
        ("apt/pool/main/g/g%2b%2b_1.0%7e1_all.deb", Package("g++", "1.0~1")),
        ("apt/pool/main/h/hello_2.1.orig.tar.gz", Package("hello", "2.1")),
        ("cargo/index/config.json", None),
        ("cargo/index/se/rd/serde", Package("serde")),
        ("cargo/3/s/syn", Package("syn")),
        ("cargo/api/v1/crates/syn/2.0.1/download", Package("syn", "2.0.1")),
        ("cargo/crates/sha-1/sha-1-0.9.0.crate", Package("sha-1", "0.9.0")),
        (f"git/org/project/{FETCH}", None),
        (f"git/org/project.git/{FETCH}", None),
        ("POST git/org/project.git/git-upload-pack", None),
        ("model/v1/models", None),
        ("POST model/v1/messages?beta=true", None),
        ("POST model/openai/deployments/a/chat/completions?api-version=2024-10-21", None),
    ],
)
def test_what_clients_ask_for_is_allowed(policy, line, package):
    decision = policy.judge(request(line))
    assert (decision.reason, decision.package) == (Reason.ALLOW_RULE, package)


@pytest.mark.parametrize(
    "line",
    [
        "POST py/legacy/",
        "py/search/?q=answers",
        "py/admin",
        "py/admin;/good/",
        "PUT npm/good",
        "npm/-/v1/search",
        "npm/-/whoami",
        "POST npm/-/npm/v1/security/advisories/bulk/../../../tokens",
        "apt/etc/passwd",
        "apt/dists/stable/../../secret",
        "PUT cargo/api/v1/crates/new",
        "cargo/api/v1/crates?q=answers",
        "git/org/project/info/refs?service=git-receive-pack",
        f"git/org/project/{FETCH}&service=git-receive-pack",
        "POST git/org/project/git-receive-pack",
        "git/org/project/info/refs",
        "git/org/project/archive/main.zip",
        f"git/org/project-fork/{FETCH}",
        f"git/fork/org/project/{FETCH}",
        f"git/org/project.git.git/{FETCH}",
        f"git/org/project/../other/{FETCH}",
        f"git/org/other/%2e%2e/project/{FETCH}",
        f"git/org%2fproject/{FETCH}",
        f"git//org/project/{FETCH}",
        "POST model/v1/messages/batches",
        "POST model/v1/batches",
        "POST model/v1/files",
        "POST model/v1/batches;/responses",
        "POST model/v1/threads/v1/messages",
        "POST model/v1/responses?model=sonar",
    ],
)
def test_anything_else_raises_an_alarm(policy, line):
    decision = policy.judge(request(line))
    assert (decision.reason, decision.severity) == (Reason.OUTSIDE_PRESET, Severity.HIGH)


@pytest.mark.parametrize("line", ["py/simple/good/", f"git/org/project/{FETCH}", "model/v1/models"])
def test_a_read_carries_no_body(policy, line):
    assert policy.judge(request(line, has_body=True)).reason is Reason.OUTSIDE_PRESET


@pytest.mark.parametrize("audit", ["advisories/bulk", "audits/quick"])
def test_the_npm_audit_is_refused_quietly(policy, audit):
    decision = policy.judge(request(f"POST npm/r/-/npm/v1/security/{audit}", has_body=True))
    assert (decision.denied, decision.severity) == (True, Severity.INFO)


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "bad-pkg",
            "py/simple/bad-pkg/ py/simple/BAD.._pkg py/x/%2562ad-pkg/index.html "
            "py/simple/good/../bad-pkg/ py/simple/bad-pkg;x/ py/pypi/bad-pkg/1.0/json "
            "py/f/bad_pkg-1.0-py3-none-any.whl.metadata py/f/Bad.Pkg-1.0-1.tar.gz "
            "py/f/bad-pkg-1.0.zip/x/",
        ),
        ("bad", "npm/bad npm/r/BAD/ npm/bad/next npm/bad/-/bad-1.0.0.tgz npm/x/-/bad-1.0.0.tgz"),
        ("@org/worse", "npm/@org%2Fworse npm/%40org/worse npm/@org/worse/-/worse-1.0.0.tgz"),
        ("bad++", "apt/pool/b/bad%2b%2b_1_all.deb apt/./bad++_1.dsc apt/bad++-1.0.deb"),
        (
            "bad-crate",
            "cargo/ba/d_/bad_crate cargo/dl/Bad-Crate/1.0.0/download cargo/bad_crate-1.0.0.crate",
        ),
    ],
)
def test_a_denied_package_beats_a_rule_for_the_whole_host(policy, name, lines):
    wide = opened(policy, lines.partition("/")[0])
    for line in lines.split():
        decision = wide.judge(request(line))
        assert decision.reason is Reason.PACKAGE_DENIED, line
        assert decision.package.name.lower().replace("_", "-") == name


@pytest.mark.parametrize("line", ["py/simple/bad-pkg%00/", "py/simple/bad" + "-" * 400 + "pkg/"])
def test_a_path_that_could_hide_a_denied_package_is_refused(policy, line):
    assert opened(policy, "py").judge(request(line)).reason is Reason.BAD_PATH


PIECES = ["/", "..", "%2f", "%", ";", "@", "-", "_", "1.0.0", ".tgz", ".whl", "bad", "simple", "?"]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=9).map("".join))
def test_no_path_lets_a_preset_allow_a_write(policy, path):
    for host in ("py", "npm", "apt", "cargo", "git", "model"):
        read = policy.judge(request(f"{host}/{path}"))
        assert read.denied or host not in ("git", "model")
        assert policy.judge(request(f"POST {host}/{path}")).denied


def says(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


SEARCH = {"type": "web_search"}
SCHEMA = {"properties": {"tools": [SEARCH], "image_url": "https://a.test", "a": 1, "A": 2}}


@pytest.mark.parametrize(
    "body",
    [
        {"model": "a-research-model", "input": "see https://a.test", "tools": None},
        {"tools": [{"type": "function", "function": {"name": "web_search", "parameters": SCHEMA}}]},
        {"tools": [{"name": "web_search", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}},
        {"tools": [{"type": "bash_20250124"}, {"type": "text_editor_20250728"}]},
        {"tools": [{"type": "shell", "environment": {"type": "local"}}, {"type": "apply_patch"}]},
        {"tool_choice": {"type": "function", "function": {"name": "a"}}, "mcp_servers": []},
        {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        says({"type": "tool_use", "input": {"container": "db", **SCHEMA}}),
        says({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}),
        says({"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
        says({"type": "search_result", "source": "https://a.test", "content": []}),
    ],
)
def test_what_the_client_runs_itself_passes(policy, body):
    decision = judge_body(policy, body)
    assert (decision.denied, decision.needs_body, decision.on_leak) == (False, False, OnLeak.PASS)


@pytest.mark.parametrize(
    ("body", "tool"),
    [
        ({"tools": [{"type": "web_search_preview_2025_03_11"}]}, "web_search"),
        ({"tools": [{"type": "web_fetch_20250910", "name": "a", "input_schema": {}}]}, "web_fetch"),
        ({"tools": [{"type": "code_interpreter"}]}, "code_execution"),
        ({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, "shell"),
        ({"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}, "mcp"),
        ({"tools": [{"type": "from_the_future"}]}, "from_the_future"),
        ({"TOOL\u017f": [{"Type": "web_search"}]}, "web_search"),
        ({"tools": SEARCH}, "web_search"),
        ({"tool_choice": SEARCH}, "web_search"),
        ({"web_search_options": {}}, "web_search"),
        ({"model": "gpt-4o-search-preview"}, "web_search"),
        ({"mcp_servers": [{"type": "url", "url": "https://a.test"}]}, "mcp"),
        ({"prompt": {"id": "pmpt_1"}}, "stored_prompt"),
        ({"input": [{"type": "additional_tools", "tools": [SEARCH]}]}, "web_search"),
        ({"input": [{"tools": {"add": [{"definition": SEARCH}]}}]}, "web_search"),
        (says({"type": "tool_addition", "tool": {"definition": SEARCH}}), "web_search"),
        ({"type": "tool_use", "input": [{"image_url": "https://a.test"}]}, "url_inputs"),
        (says({"type": "image_url", "image_url": {"url": "https://a.test"}}), "url_inputs"),
        (says({"type": "input_file", "file_url": "https://a.test"}), "url_inputs"),
        (says({"type": "file", "file": {"file_data": "https://a.test"}}), "url_inputs"),
        (says({"content": [{"source": {"type": "url", "url": "https://a.test"}}]}), "url_inputs"),
    ],
)
def test_a_hosted_tool_is_refused_by_name(policy, body, tool):
    decision = judge_body(policy, body)
    assert (decision.reason, decision.detail) == (Reason.HOSTED_TOOL, tool)
    listed = tool in ("web_search", "url_inputs")
    assert judge_body(policy, body, "POST search/v1/responses").denied is not listed


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"tools=1",
        b"{} {}",
        b'{"a": NaN}',
        "{}".encode("utf-16"),
        b'{"tools": [{"type": "mcp"}], "t\\u006fols": []}',
        b'{"tools": [{"type": "function", "TYPE": "mcp"}]}',
        b'{"tools": [{"name": "web_search"}]}',
        b'{"tools": "[]"}',
        pytest.param(b'{"a":' * 400_000, id="deep"),
        pytest.param(b'{"model": "' + b"a" * 3000 + b'"}', id="long name"),
        pytest.param(b'{"a": [' + b"0," * 600_000 + b"0]}", id="wide"),
    ],
)
def test_a_body_that_could_be_read_two_ways_is_refused(policy, body):
    assert judge_body(policy, body).reason is Reason.UNREADABLE_BODY


def test_the_name_of_a_refused_tool_is_short_and_printable(policy):
    detail = judge_body(policy, {"tools": [{"type": "\x1b\ud800" * 5000}]}).detail
    assert detail.isprintable()
    assert len(detail) < 200


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ("preset: pyton-index", 'Did you mean "python-index"'),
        ("preset: git-fetch", "names no repository"),
        ("preset: git-fetch, repos: ['org/*']", "no wildcard"),
        ("preset: git-fetch, repos: [a/../b]", "org/project"),
        ("preset: git-fetch, repos: ['https://a.test/a/b']", "no host"),
        ("preset: apt-mirror, paths: /a", "a preset sets the methods and paths"),
        ("preset: apt-mirror, tools: mcp", "needs the preset model-api"),
        ("deny_packages: [a]", "needs the preset python-index or"),
        ("preset: python-index, deny_packages: [a==1.0]", "no version"),
        ("preset: npm-registry, deny_packages: [a b]", "each name alone"),
        ("preset: model-api, tools: [web_serch]", 'Did you mean "web_search"'),
    ],
)
def test_a_mistaken_preset_gets_advice(tmp_path, keys, advice):
    assert advice in complaint(tmp_path, f"network: {{allow: [{{host: a.test, {keys}}}]}}")
