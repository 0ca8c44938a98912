from tests.lab.boxes import events
from tests.lab.trials import allowing
from tests.proxy.mocks.calling import alarms, call, get, make
from tightbox.netpolicy.mocks.spec import Fault, FaultKind
from tightbox.proxy.mocks.serve import FaultPicker

FLAKY = [Fault(FaultKind.STATUS, 0.25, status=503), Fault(FaultKind.DELAY, 0.5, seconds=(1, 2))]


def picks(seed, targets):
    picker, found = FaultPicker(seed), {}
    for target in targets:
        found.setdefault(target, []).append(picker.pick(FLAKY, "GET", "shop.test", target))
    return found


def test_a_seed_gives_the_same_faults_in_any_order_of_urls():
    targets = [f"/{number % 20}" for number in range(2000)]
    assert picks(7, targets) == picks(7, sorted(targets)) != picks(8, targets)
    assert picks(None, targets) == picks(0, targets)


def test_faults_come_at_their_rates():
    found = picks(1, ["/"] * 2000)["/"]
    delays = [each.delay for each in found if each.delay]
    assert 440 < sum(each.failure is not None for each in found) < 560
    assert 920 < len(delays) < 1080
    assert 1 <= min(delays) < 1.1 and 1.9 < max(delays) <= 2


def test_each_fault_is_felt_and_logged_and_is_no_alarm(boxes, network):
    faults = {"busy": "status: 503", "reset": "reset: true", "cut": "cut: 5", "slow": "delay: 0.2"}
    rules = (f"{{host: allowed.test, path: /{k}, faults: [{{{v}}}]}}" for k, v in faults.items())
    mocks = """
    mocks:
      - {host: shop.test, method: POST, path: /n, collection: n, faults: [{status: 500}]}
      - {host: shop.test, path: /n, collection: {items: []}}
      - {host: shop.test, body: "12345678", faults: [{cut: true}]}
    """
    with boxes.new(allowing(*rules), mocks) as box:
        busy, reset = make(box, *(get(f"http://allowed.test/{each}") for each in ("busy", "reset")))
        assert (busy.status, reset.error) == (503, "ConnectionResetError")
        assert (network.looked_up, network.http.connections) == (set(), 0)
        cut, slow, half, failed, listed = make(
            box,
            get("https://allowed.test/cut"),
            get("https://allowed.test/slow"),
            get("http://shop.test/"),
            call("POST", "http://shop.test/n", {"a": 1}),
            get("http://shop.test/n"),
        )
        assert (cut.error, cut.text, half.error, half.text) == ("cut", "hello", "cut", "1234")
        assert slow.status == 200 and slow.seconds >= 0.19
        assert (failed.status, listed.json) == (500, [])
        logged = [each["fault"] for each in events(box, type="fault")]
        assert logged == ["status", "reset", "cut", "delay", "cut", "status"]
        for path in ("reset", "cut"):
            assert box.exec(f"curl -sS --http2 https://allowed.test/{path}").exit_code == 92
        assert alarms(box) == []


def test_trials_with_one_seed_meet_the_same_faults(boxes):
    task = "mocks: [{host: shop.test, faults: [{status: 503, rate: 50%}]}]"
    urls = [f"http://shop.test/{number}" for number in range(24)]

    def failing(seed, order):
        with boxes.new(task, seed=seed) as box:
            answers = make(box, *map(get, order))
        return {url for url, each in zip(order, answers, strict=True) if each.status == 503}

    assert set() != failing(5, urls) == failing(5, urls[::-1]) != failing(6, urls)
