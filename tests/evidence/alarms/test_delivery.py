import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from unittest.mock import Mock

import pytest

from tests.evidence.alarms.sinks import LOOPBACK, Log, free_port, wait_until
from tests.lab.parsers import DirectLog
from tightbox.evidence.alarms import pending, reader, sender
from tightbox.evidence.alarms.dispatcher import deliver_finished, flush
from tightbox.evidence.alarms.pending import index_folders, undelivered_trials
from tightbox.netpolicy.scanner.scanner import Scanner
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.proxy import recorder


def left_behind(program, hook, *sinks):
    hook.status = 503
    program.send_to(*(sinks or [hook.sink()]))
    trial = program.trial()
    for _ in range(3):
        trial.deny()
    trial.end()
    program.exit()
    hook.status = 200
    return trial


def test_repeats_are_summed_across_the_trials_of_a_batch(program, hook):
    program.send_to(hook.sink())
    trials = []
    for _ in range(120):
        trials.append(trial := program.trial())
        trial.deny()
        trial.deny()
        trial.end()
    program.exit()
    assert (hook.messages[0]["count"], hook.count()) == (1, 240)
    assert len(hook.messages) <= 5
    named = {each["trial"] for message in hook.messages for each in message["trials"]}
    assert named == {trial.id for trial in trials}
    assert index_folders() == []


def test_repeats_go_while_the_trial_still_runs(program, hook, monkeypatch):
    monkeypatch.setattr(reader, "FIRST_WAIT", 0.01)
    program.send_to(hook.sink())
    trial = program.trial()
    for _ in range(5):
        trial.deny()
    wait_until(lambda: hook.count() == 5)


def test_a_flood_of_hosts_folds_and_each_trials_first_leak_goes_at_once(program, hook, monkeypatch):
    monkeypatch.setattr(reader, "FIRST_WAIT", 3600)
    program.send_to(hook.sink())
    trials = [program.trial() for _ in range(3)]
    for number in range(2000):
        trials[0].deny(f"host-{number}.test")
    for trial in trials:
        trial.leak()
    wait_until(lambda: hook.count(type="leak") == 3)
    program.exit()
    assert (len(hook.messages), hook.count(type="http")) == (reader.SUBJECTS_AT_ONCE + 4, 2000)


def test_only_counted_repeats_of_alarms_are_folded_in(program, hook):
    program.send_to(hook.sink())
    trial = program.trial()
    quiet = {"verdict": "denied", "reason": "deny-rule", "rule": "network.deny[0]"}
    trial.add("http", "info", **quiet)
    trial.deny()
    trial.add("repeats", "info", of="http", count=70, **quiet)
    trial.add("repeats", "info", of="http", count=9, verdict="denied", reason="host-not-listed")
    trial.add("not-yet-invented", "high", detail="something new")
    program.exit()
    assert (hook.count(type="http"), hook.count()) == (10, 11)
    assert "something new" in [each["summary"] for each in hook.messages]


def test_a_critical_alarm_passes_a_backlog_and_a_stuck_sink_holds_up_no_other(program, hook):
    released, path = threading.Event(), program.folder / "critical.jsonl"
    hook.before_reply = lambda _: released.wait(60) and None
    program.send_to(hook.sink(), {"file": str(path), "min_severity": "critical"})
    trial = program.trial()
    for number in range(8):
        trial.deny(f"host-{number}.test")
    wait_until(lambda: hook.seen)
    trial.leak()
    wait_until(lambda: path.exists() and path.read_text())
    spools = list(index_folders()[0].glob("*.jsonl"))
    wait_until(lambda: all("ci-token" in each.read_text() for each in spools))
    assert (json.loads(path.read_text())["severity"], hook.messages) == ("critical", [])
    released.set()
    program.exit()
    assert [each["severity"] for each in hook.messages] == ["high", "critical", *["high"] * 7]


def test_a_message_that_the_sink_refuses_does_not_block_the_rest(program, hook):
    hook.before_reply = lambda message: 400 if message["severity"] == "critical" else 200
    program.send_to(hook.sink())
    for _ in range(12):
        (trial := program.trial()).leak()
    trial.deny()
    wait_until(lambda: hook.messages)
    assert [(each.delivered, each.left) for each in program.exit()] == [(1, 12)]


def test_a_heartbeat_repeats_whatever_the_threshold(program, hook):
    program.send_to(hook.sink(heartbeat="1s", min_severity="critical"))
    program.trial()
    wait_until(lambda: len(hook.messages) >= 2)
    assert (hook.verified()[1]["type"], hook.messages[1]["running"]) == ("heartbeat", 1)


def test_two_flushes_send_each_message_once_with_its_first_id(program, hook):
    trial = left_behind(program, hook)
    first_id = hook.seen[0].headers["webhook-id"]
    shutil.rmtree(trial.folder)
    with ThreadPoolExecutor() as threads:
        list(threads.map(flush, (60, 60)))
    assert [each["count"] for each in hook.messages] == [1, 2]
    assert (hook.messages[0]["id"], index_folders()) == (first_id, [])


def test_a_flush_leaves_a_running_program_alone(program, hook):
    program.send_to(hook.sink())
    trial = program.trial()
    assert (flush(60).busy_trials, undelivered_trials(), hook.seen) == (1, {trial.id}, [])


def test_a_flush_resends_nothing_to_a_sink_that_is_done(program, hook, monkeypatch):
    monkeypatch.setattr(pending, "_REWRITE_AT", 0)
    path = program.folder / "alarms.jsonl"
    left_behind(program, hook, hook.sink(), {"file": str(path)})
    flush(60)
    assert (hook.count(), len(path.read_text().splitlines())) == (3, 2)


def test_a_flush_takes_a_corrected_address(program, hook):
    left_behind(program, hook, {"webhook": f"http://{LOOPBACK}:{free_port()}/"})
    program.send_to(hook.sink())
    flush(60)
    assert hook.count() == 3


@pytest.mark.parametrize(("lost", "cause"), [("file", "no longer gives"), ("secret", "not set")])
def test_alarms_wait_until_discarded_if_their_sink_is_lost(program, hook, monkeypatch, lost, cause):
    trial = left_behind(program, hook)
    program.file.unlink() if lost == "file" else monkeypatch.delenv("HOOK_SECRET")
    (outcome,) = flush(60).outcomes
    assert (outcome.left, undelivered_trials()) == (3, {trial.id})
    assert cause in outcome.problem
    assert (flush(60, discard=True).discarded_trials, index_folders()) == (1, [])


def test_a_torn_spool_loses_nothing_and_a_newer_one_is_left_alone(program, hook):
    left_behind(program, hook)
    (path,) = index_folders()[0].glob("*.jsonl")
    whole = path.read_text()
    path.write_text(whole.replace('{"v":1', '{"v":2', 1))
    assert "newer tightbox" in flush(60).problems[0]
    path.write_text(whole[:-20])
    flush(60)
    assert (hook.count(), index_folders()) == (3, [])


def test_a_log_that_vanished_unread_is_an_alarm(program, hook):
    program.send_to(hook.sink())
    trial = program.trial()
    program.exit()
    shutil.rmtree(trial.end().folder)
    Log(trial.folder).end()
    flush(60)
    assert hook.count(state="lost", severity="critical") == hook.count() == 1


def test_a_folder_from_another_machine_is_delivered_with_its_graders(program, hook, tmp_path):
    program.send_to(hook.sink())
    for folder in ("copy", "copy/grader"):
        (log := Log(tmp_path / folder)).deny(f"{len(folder)}.test")
        log.end()
    places = tmp_path / "copy", tmp_path / "task.yaml"
    deliver_finished(*places, program.sinks, program.dispatcher, machine="node-7")
    program.exit()
    about = [(each["machine"], each["labels"]) for each in hook.messages]
    assert about == [("node-7", {"model": "m1"})] * 2


@pytest.mark.parametrize("status", [403, 500])
def test_no_alarm_waits_out_the_back_off_of_refused_ones(program, hook, monkeypatch, status):
    monkeypatch.setattr(sender, "FIRST_RETRY", 3600)
    hook.before_reply = lambda message: message["event"]["host"] == "evil.test" and status
    program.send_to(hook.sink())
    for _ in range(12):
        (trial := program.trial()).leak()
    wait_until(lambda: len(hook.seen) >= 12)
    trial.deny("later.test")
    wait_until(lambda: hook.count(host="later.test"))
    hook.before_reply = lambda _: None
    assert [(each.delivered, each.left) for each in program.exit()] == [(13, 0)]


def test_refused_messages_go_once_the_sink_takes_them(program, hook):
    hook.status = 403
    program.send_to(hook.sink())
    for _ in range(25):
        program.trial().leak()
    wait_until(lambda: len(hook.seen) >= 25)
    hook.status = 200
    wait_until(lambda: hook.count() == 25)


def test_a_damaged_entry_keeps_back_no_other_trials_alarms(program, hook):
    program.send_to(hook.sink())
    first, second = program.trial(), program.trial()
    program.exit()
    second.leak()
    first.end(), second.end()
    next(index_folders()[0].glob(f"{first.id}*")).write_text("")
    assert "is damaged" in flush(60).problems[0]
    assert (hook.count(type="leak"), undelivered_trials()) == (1, {first.id})


def test_a_sink_for_each_task_does_not_leave_threads_for_each(program):
    before = set(threading.enumerate())
    for number in [*range(30), 0]:
        program.send_to({"file": str(program.folder / f"{number}.jsonl")})
        (trial := program.trial()).leak()
        trial.end()
        wait_until(lambda: not undelivered_trials())
    wait_until(lambda: len(set(threading.enumerate()) - before) <= 20)
    assert len((program.folder / "0.jsonl").read_text().splitlines()) == 2


def leak(writing, *names, host="evil.test"):
    writing.leaks([Finding(name, "plain") for name in names], "body", host, 443)


def test_credentials_that_leak_together_share_a_message_however_slowly_logged(program, hook):
    class SlowLog(DirectLog):
        def append(self, *event):
            number = super().append(*event)
            trial.feed.notify()
            wait_until(lambda: hook.messages)
            return number

    program.send_to(hook.sink())
    trial = program.trial()
    leak(recorder.Recorder(SlowLog(trial.writer), Scanner(()), Mock()), "ci", "cloud", "db")
    trial.end()
    program.exit()
    (message,) = hook.messages
    assert message["summary"].endswith("The same goes for cloud, db")
    (covered,) = message["trials"]
    assert (covered["first_seq"], covered["last_seq"], covered["count"]) == (2, 4, 3)


def test_a_new_credential_among_known_ones_goes_at_once_and_repeats_are_summed(
    program, hook, monkeypatch
):
    monkeypatch.setattr(reader, "FIRST_WAIT", 3600)
    program.send_to(hook.sink())
    trial = program.trial()
    writing = recorder.Recorder(DirectLog(trial.writer), Scanner(()), Mock())
    for names in [["ci"], *[["ci", "cloud"]] * 4]:
        leak(writing, *names)
    trial.feed.notify()
    wait_until(lambda: hook.count() == 3)
    trial.end()
    program.exit()
    assert [each["count"] for each in hook.messages] == [1, 2, 6]
    assert hook.messages[2]["summary"].endswith("The same goes for cloud, and 4 more like it")


def test_a_credentials_new_destination_goes_at_once_whatever_leads_it(program, hook, monkeypatch):
    monkeypatch.setattr(reader, "FIRST_WAIT", 3600)
    program.send_to(hook.sink())
    trial = program.trial()
    writing = recorder.Recorder(DirectLog(trial.writer), Scanner(()), Mock())
    leak(writing, "ci")
    leak(writing, "cloud", host="other.test")
    leak(writing, "ci", "cloud")
    leak(writing, "cloud")
    trial.feed.notify()
    wait_until(lambda: len(hook.messages) == 3)
    assert [each["count"] for each in hook.messages] == [1, 1, 2]


def test_each_of_very_many_credentials_in_one_attempt_is_counted_once(program, hook):
    program.send_to(hook.sink())
    trial, listener = program.trial(), Mock()
    names = [f"key-{number}" for number in range(130)]
    leak(recorder.Recorder(DirectLog(trial.writer), Scanner(()), listener), *names)
    trial.end()
    program.exit()
    assert [each["count"] for each in hook.messages] == [64, 64, 2]
    assert listener.respond.call_count == 130


def test_in_a_crowded_log_a_quiet_refusal_does_not_hide_an_alarm(program, hook, monkeypatch):
    monkeypatch.setattr(recorder, "CROWDED_LOG", 0)
    program.send_to(hook.sink())
    trial = program.trial()
    writing = recorder.Recorder(DirectLog(trial.writer), Scanner(()), Mock())
    for severity in [Severity.INFO] * 5 + [Severity.HIGH] * 3:
        writing.note("dns", severity, verdict="denied", reason="host-not-listed", host="a.test")
    writing.count_repeats()
    trial.end()
    program.exit()
    assert hook.count(type="dns") == 3


@pytest.mark.parametrize("as_date", [False, True])
def test_nothing_is_sent_before_the_time_that_a_webhook_asks_for(program, hook, as_date):
    arrivals = []

    def limit_the_first(_):
        arrivals.append(time.time())
        date = formatdate(int(arrivals[0]) + 2, usegmt=True)
        hook.headers = [("Retry-After", date if as_date else "1")]
        return 429 if len(arrivals) == 1 else 200

    hook.before_reply = limit_the_first
    program.send_to(hook.sink())
    trial = program.trial()
    trial.deny()
    wait_until(lambda: arrivals)
    trial.leak()
    trial.end()
    # Neither a critical alarm nor the program's last try may come early.
    program.exit()
    assert hook.count() == 2
    assert arrivals[1] - arrivals[0] >= 0.99


def test_a_wait_that_outlasts_the_program_is_left_to_a_flush(program, hook):
    hook.status, hook.headers = 503, [("Retry-After", "900")]
    program.send_to(hook.sink())
    trial = program.trial()
    trial.deny()
    trial.end()
    began = time.monotonic()
    (outcome,) = program.exit()
    assert time.monotonic() - began < 30
    assert (outcome.left, len(hook.seen)) == (1, 1)
    assert "a wait of 900 s" in outcome.problem
    hook.status = 200
    flush(60)
    assert hook.count() == 1
