"""Budgets on a rule or a trial."""

from tests.lab.trials import allowing
from tightbox.audits.lab.namespace import ALLOWED

STATUSES = "curl -s -o /dev/null -w '%{http_code} '"


def statuses(*urls):
    return "; ".join(f"{STATUSES} {url}" for url in urls)


def test_a_rules_requests_run_out_and_other_rules_go_on(trials, network):
    task = allowing('{host: "*.allowed.test", budget: {requests: 2}}', "allowed.test")
    hosts = ("a.allowed.test", "b.allowed.test", "c.allowed.test", "allowed.test")
    outcome = trials.shell(task, statuses(*hosts))
    assert outcome.stdout.split() == ["200", "200", "429", "200"]
    (alarm,) = outcome.alarms
    assert (alarm["reason"], alarm["rule"]) == ("over-budget", "network.allow[0]")
    assert "c.allowed.test" not in network.looked_up


def test_the_trials_budget_spans_its_rules_but_not_its_mocks(trials, network):
    task = allowing("allowed.test", "b.allowed.test", budget="{requests: 1}")
    script = statuses("mock.test", "allowed.test", "b.allowed.test", "mock.test")
    outcome = trials.shell(f"{task}mocks: [{{host: mock.test}}]", script)
    assert outcome.stdout.split() == ["200", "200", "429", "200"]
    assert len(network.allowed_saw) == 1


def test_a_rate_recovers(trials, network):
    task = allowing("{host: allowed.test, budget: {rate: 2/s}}")
    outcome = trials.shell(task, "curl -s 'allowed.test/[1-4]'; sleep 1.1; curl -s allowed.test/5")
    assert [seen.path for seen in network.allowed_saw] == ["/1", "/2", "/5"]
    assert len(outcome.events(reason="over-budget")) == 2


def test_bytes_count_heads_as_well_as_bodies(trials, network):
    task = allowing("{host: allowed.test, budget: {bytes_sent: 2KiB}}")
    long = "$(printf %01500d 0)"
    script = statuses(
        f"allowed.test/{long}", f"-H X:{long} allowed.test", f"-d {long} allowed.test"
    )
    assert trials.shell(task, script).stdout.split() == ["200", "429", "429"]


def test_a_streamed_upload_is_cut_at_its_budget(trials, network):
    task = allowing("{host: allowed.test, budget: {bytes_sent: 3MiB}}")
    outcome = trials.shell(task, "head -c 9000000 /dev/zero | curl -sS -T - https://allowed.test/")
    (seen,) = network.ended_requests(at_least=1)
    assert (2 * 2**20 < seen.size <= 3 * 2**20, seen.complete) == (True, False)
    assert outcome.events(type="http", reason="over-budget")
    assert outcome.events(type="response", complete=False)


def test_raw_tcp_is_cut_at_its_budget(trials, network):
    sizes = []

    def count(connection):
        while data := connection.recv(65536):
            sizes.append(len(data))

    network.serve_tcp(ALLOWED, 2222, count)
    task = allowing("{host: allowed.test, ports: 2222, protocol: tcp, budget: {bytes_sent: 1MiB}}")
    outcome = trials.shell(task, "head -c 50000000 /dev/zero > /dev/tcp/allowed.test/2222")
    assert 0 < sum(sizes) <= 2**20
    assert outcome.events(type="tcp", reason="over-budget")
