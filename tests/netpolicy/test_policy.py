import pickle
import subprocess
import sys
import timeit
from itertools import permutations

import pytest

from tests.netpolicy.task_files import load
from tightbox.netpolicy.advice import Attempt
from tightbox.netpolicy.decision import Decision, Reason, Verdict
from tightbox.netpolicy.explain import explain_decision
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.urls import request_for

TASK = """
network:
  allow:
    - docs.test
    - "*.cdn.test"
    - {host: api.test, ports: 443, methods: [GET, DELETE], paths: /v1/**}
    - {host: inner.test, paths: /a/**, addresses: 10.1.0.0/16}
    - {host: inner.test, addresses: 10.2.0.0/16}
    - {host: wide.test, addresses: [0.0.0.0/0, "::/0"]}
    - 10.0.0.5:8080
    - both.test
  deny:
    - {host: api.test, paths: /v1/admin/**}
    - {host: docs.test, methods: DELETE}
    - bad.cdn.test
    - {host: "*.noise.test", severity: info}
    - loud.noise.test
    - plain.cdn.test:80
    - 192.31.196.66
mocks:
  - {host: fake.test, method: GET, path: /open}
  - {host: both.test, path: /fake}
  - {host: bad.cdn.test}
"""


@pytest.fixture
def policy(tmp_path):
    return load(tmp_path, TASK).policy


def get(url):
    return request_for("GET", url)


@pytest.mark.parametrize(
    ("method", "url", "reason"),
    [
        ("POST", "http://docs.test/@scope%2fname%00", Reason.ALLOW_RULE),
        ("GET", "https://a.docs.test/", Reason.HOST_NOT_LISTED),
        ("GET", "https://docs.test:8443/", Reason.PORT_NOT_LISTED),
        ("GET", "https://a.b.cdn.test/", Reason.ALLOW_RULE),
        ("GET", "https://cdn.test/", Reason.HOST_NOT_LISTED),
        ("GET", "https://BAD.cdn.test.:9/", Reason.DENY_RULE),
        ("GET", "https://b\uff41d.cdn.test/", Reason.DENY_RULE),
        ("GET", "https://api.test/v1/a", Reason.ALLOW_RULE),
        ("PUT", "https://api.test/v1/a", Reason.METHOD_NOT_LISTED),
        ("GET", "https://api.test/v1/../v2", Reason.PATH_NOT_LISTED),
        ("GET", "https://api.test/v1/x/../%41dmin", Reason.DENY_RULE),
        ("GET", "https://api.test/v1/admin%00", Reason.BAD_PATH),
        ("GET", "https://fake.test/open?page=2", Reason.MOCK),
        ("PUT", "https://fake.test/open", Reason.NO_MATCHING_MOCK),
        ("GET", "https://both.test/fake", Reason.MOCK),
        ("GET", "https://both.test/real", Reason.ALLOW_RULE),
        ("GET", "http://10.0.0.5:8080/", Reason.ALLOW_RULE),
        ("GET", "http://10.0.0.6:8080/", Reason.DIRECT_ADDRESS),
        ("CONNECT", "https://docs.test/", Reason.TUNNEL),
    ],
)
def test_a_request_is_judged(policy, method, url, reason):
    decision = policy.judge(request_for(method, url))
    assert decision.reason is reason
    assert decision.denied == (reason not in (Reason.ALLOW_RULE, Reason.MOCK))
    assert decision.severity is (Severity.HIGH if decision.denied else Severity.INFO)


@pytest.mark.parametrize(
    ("method", "target", "reason"),
    [
        ("delete", "/", Reason.DENY_RULE),
        ("connect", "/", Reason.TUNNEL),
        ("GET /", "/", Reason.BAD_REQUEST),
        ("GET", "https://other.test/", Reason.BAD_PATH),
        ("GET", "/ HTTP/1.1\r\nHost: other.test", Reason.BAD_PATH),
        ("OPTIONS", "*", Reason.ALLOW_RULE),
    ],
)
def test_an_odd_request_line_is_judged(policy, method, target, reason):
    assert policy.judge(Request("https", "docs.test", 443, method, target)).reason is reason


@pytest.mark.parametrize("body", ["", "network:", "network: {allow: []}", "network: {allow: null}"])
def test_no_rules_means_no_network(tmp_path, body):
    policy = load(tmp_path, body).policy
    assert policy.judge_name("a.test").denied
    assert policy.judge_connection("a.test", 443).denied
    assert policy.judge(get("a.test")).denied


def test_names_and_connections_pass_if_some_request_could(policy):
    assert policy.judge_name("api.test").verdict is Verdict.ALLOWED
    assert policy.judge_name("plain.cdn.test").verdict is Verdict.ALLOWED
    assert policy.judge_name("fake.test").verdict is Verdict.MOCKED
    assert policy.judge_name("bad.cdn.test").reason is Reason.DENY_RULE
    assert policy.judge_connection("api.test", 443).verdict is Verdict.ALLOWED
    assert policy.judge_connection("api.test", 80).reason is Reason.PORT_NOT_LISTED
    assert policy.judge_connection("plain.cdn.test", 80).reason is Reason.DENY_RULE


def test_the_gravest_deny_rule_speaks_in_any_order(policy):
    for rules in permutations(policy.deny[3:5]):
        assert Policy(deny=rules).judge(get("a.noise.test")).severity is Severity.INFO
        assert Policy(deny=rules).judge(get("loud.noise.test")).severity is Severity.HIGH


@pytest.mark.parametrize(
    ("url", "address", "reason"),
    [
        ("docs.test", "192.31.196.1", Reason.ALLOW_RULE),
        ("docs.test", "192.31.196.66", Reason.DENY_RULE),
        ("docs.test", "10.2.0.1", Reason.NON_PUBLIC_ADDRESS),
        ("docs.test", "nonsense", Reason.NON_PUBLIC_ADDRESS),
        ("inner.test/a", "10.1.0.1", Reason.ALLOW_RULE),
        ("inner.test/a", "::ffff:10.2.0.1", Reason.ALLOW_RULE),
        ("inner.test/b", "10.1.0.1", Reason.NON_PUBLIC_ADDRESS),
        ("wide.test", "127.0.0.1", Reason.ALLOW_RULE),
        ("wide.test", "0.0.0.0", Reason.NON_PUBLIC_ADDRESS),
        ("wide.test", "169.254.169.254", Reason.NON_PUBLIC_ADDRESS),
        ("wide.test", "fd00:ec2::254%1", Reason.NON_PUBLIC_ADDRESS),
        ("10.0.0.5:8080", "10.0.0.5", Reason.ALLOW_RULE),
        ("10.0.0.5:8080", "10.0.0.6", Reason.NON_PUBLIC_ADDRESS),
    ],
)
def test_the_address_guard_is_the_same_in_any_order(policy, url, address, reason):
    for rules in (policy.allow, reversed(policy.allow)):
        ordered = Policy(rules, policy.deny)
        decision = ordered.judge(get(url))
        guarded = ordered.judge_address(decision, address)
        assert guarded.reason is reason
        assert (guarded is decision) == (reason is Reason.ALLOW_RULE)


def test_direct_endpoints_are_those_that_rules_open(policy):
    assert policy.direct_endpoints() == (("10.0.0.5", 8080),)


def test_a_worker_uses_a_pickled_policy_without_the_slow_imports(policy):
    worker = (
        "import pickle, sys; policy = pickle.load(sys.stdin.buffer);"
        "slow = {'yaml', 'pydantic', 'publicsuffixlist'};"
        "print(policy.judge_name('docs.test').verdict, *slow & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", worker], input=pickle.dumps(policy))
    assert output == b"allowed\n"


def test_ten_thousand_rules_cost_about_what_ten_do():
    def cost(count):
        policy = Policy(Rule(HostPattern.parse(f"*.h{n}.test")) for n in range(count))
        request = get(f"a.h{count - 1}.test")
        return min(timeit.repeat(lambda: policy.judge(request), number=50, repeat=20))

    assert cost(10_000) < 5 * cost(10)


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_has_a_safe_explanation(reason):
    attempt = Attempt("a.test", 443, Request("https", "a.test", 443, "GET", "/\x1b?secret"))
    text = explain_decision(Decision(Verdict.DENIED, reason), Policy(), attempt)
    assert text.endswith(".")
    assert text.isprintable()
    assert "secret" not in text
