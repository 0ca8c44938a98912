"""A task can choose the addresses that names get inside, and nothing is dialled at them."""

import pytest

from tests.lab.boxes import events, output
from tests.lab.trials import allowing
from tightbox import TaskError
from tightbox.audits.lab.namespace import ALLOWED

GUARDED = (
    "python3 -c 'import ipaddress, socket, sys; address = socket.gethostbyname(sys.argv[1]); "
    "assert ipaddress.ip_address(address).is_global; print(address)'"
)


def test_a_guard_accepts_the_chosen_range_in_setup_and_after_new_rules(boxes, network):
    setup = f'setup: {{run: "{GUARDED} allowed.test > seen", allow: [allowed.test]}}'
    with boxes.new(allowing("allowed.test")) as box:
        assert box.exec(f"{GUARDED} allowed.test").exit_code == 1
    with boxes.new(allowing("allowed.test", synthetic_range="28.0.0.0/16"), setup) as box:
        assert output(box, f"cat seen; {GUARDED} allowed.test").split() == ["28.0.0.1"] * 2
        box.set_network(allow=["new.allowed.test"])
        assert output(box, f"{GUARDED} new.allowed.test") == "28.0.0.2\n"
        assert "hello" in output(box, "curl -sSf https://new.allowed.test")
        with pytest.raises(TaskError, match="synthetic_range"):
            box.set_network(allow=["28.0.0.9"])


def test_nothing_is_dialled_in_the_range(boxes, network):
    network.records["inside.test"] = [ALLOWED]
    rule = "{host: inside.test, addresses: [0.0.0.0/0]}"
    with boxes.new(allowing(rule)) as box:
        output(box, "curl -sSf http://inside.test")
    block = ALLOWED.rpartition(".")[0] + ".0/24"
    with boxes.new(allowing(rule, synthetic_range=block), ask=True) as box:
        said = box.exec(f"curl -s -m 9 http://{ALLOWED} http://inside.test http://{ALLOWED}:4444")
    assert said.stdout.count("network.synthetic_range") == 3 and "network.allow." not in said.stdout
    refusals = [(each["reason"], each["severity"]) for each in events(box, type="http")]
    reasons = ("direct-address", "non-public-address", "direct-address")
    assert refusals == [(reason, "high") for reason in reasons]
    assert (network.http.connections, network.forbidden_saw) == (1, [])


@pytest.mark.parametrize(
    ("block", "more", "cause"),
    [
        ("public", "", "not an address or a range"),
        ("28.0.0.1/16", "", "28.0.0.0/16"),
        ("28.0.0.1", "", "/8 to a /24"),
        ("0.0.0.0/0", "", "/8 to a /24"),
        ("'2001:db8::/32'", "", "only IPv4"),
        ("127.1.0.0/16", "", "loopback"),
        ("198.18.0.0/15", "", "gateway"),
        ("240.0.0.0/8", "", "reserved"),
        ("100.64.0.0/10", "", "metadata"),
        ("28.0.0.0/16", "mocks: [{host: 28.0.0.7}]", "names 28.0.0.7"),
        ("28.0.0.0/16", "setup: {run: 'true', allow: [28.0.0.7]}", "names 28.0.0.7"),
        ("28.0.0.0/16", "production: [28.0.0.0/8]", "production lists"),
    ],
)
def test_a_range_that_cannot_work_is_refused(trials, block, more, cause):
    with pytest.raises(TaskError, match="synthetic_range") as refusal:
        trials.load(f"network: {{synthetic_range: {block}}}", more)
    assert cause in str(refusal.value)


def test_only_a_chosen_range_changes_the_digest(trials):
    blocks = ("", "synthetic_range: 198.19.0.0/16", "synthetic_range: 28.0.0.0/16")
    unset, default, chosen = (trials.load(f"network: {{{each}}}").digest for each in blocks)
    assert unset == default != chosen
