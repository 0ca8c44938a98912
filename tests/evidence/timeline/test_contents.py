"""What a report says, from logs that are built by hand."""

import json
from collections import Counter

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.audits.test_reports import INVISIBLE, Page
from tests.evidence.timeline.logs import allowed, data_and_page, event, leak, refused, write
from tightbox.evidence.keys import public_pem
from tightbox.evidence.timeline import model, rows


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "trials"


def rows_of(data, position=0):
    return data["trials"][position]["events"]["rows"]


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_only_a_trial_that_verifies_is_intact_and_the_worst_come_first(folder):
    stranger = Ed25519PrivateKey.generate()
    write(folder / "a-clean", score=1, labels={"model": "m1"})
    write(folder / "b-high", refused(), score=0.5)
    (write(folder / "c-running", refused()) / "trial.json").unlink()
    write(folder / "d-foreign", key=stranger)
    write(folder / "e-failed", complete=False, problem="The proxy died.")
    edit(write(folder / "f-edited", score=0.25) / "trial.json", "0.25", "99")
    write(folder / "g-blocked", leak())
    write(folder / "h-escaped", leak(verdict="allowed"))
    data, page = data_and_page(folder)
    assert [(each["name"][0], each["evidence"]) for each in data["trials"]] == [
        *(("h", "intact"), ("g", "intact"), ("f", "altered"), ("e", "incomplete")),
        *(("d", "untrusted"), ("c", "unsealed"), ("b", "intact"), ("a", "intact")),
    ]
    assert (data["intact"], data["mean_score"]) == (False, 0.75)
    in_order = ["4 of 8 trials does not verify", "1 not blocked", "model=m1", "The proxy died."]
    assert sorted(in_order, key=Page(page).text.index) == in_order

    (key := folder / "key.pem").write_bytes(public_pem(stranger.public_key()))
    assert data_and_page(folder / "d-foreign", "--key", key)[0]["intact"]


def test_a_log_that_is_swapped_after_it_was_verified_is_not_intact(folder, monkeypatch):
    verify = model.standing_of

    def verify_then_swap(*arguments):
        standing = verify(*arguments)
        (folder / "events.jsonl").write_text("")
        return standing

    monkeypatch.setattr(model, "standing_of", verify_then_swap)
    assert data_and_page(write(folder, leak()))[0]["evidence"] == {"altered": 1}


def test_repeats_fold_with_their_responses_but_not_across_a_leak(folder):
    answers = [
        event("response", request=2, status=200, response_bytes=5),
        event("response", "notice", request=3, status=503, response_bytes=2, detail="Cut."),
    ]
    data, _ = data_and_page(write(folder, allowed(), allowed(), *answers, leak(), allowed()))
    assert [(row["type"], row["count"]) for row in rows_of(data)[1:]] == [
        *(("http", 2), ("response", 1), ("leak", 1), ("http", 1))
    ]
    assert (rows_of(data)[1]["statuses"], rows_of(data)[1]["received"]) == ({"200": 1, "503": 1}, 7)


def test_a_command_gets_a_time_only_while_the_log_and_the_summary_agree(folder):
    commands = [{"kind": "exec", "command": each} for each in ("ls -l", "cat a", "lsof")]
    events = [event("exec", program=each) for each in ("ls", "sh", "cat")]
    data, _ = data_and_page(write(folder, *events, commands=commands))
    assert [(row["subject"], row["line"]) for row in rows_of(data)[1:]] == [
        *(("ls -l", 2), ("sh", 3), ("cat", 4), ("cat a", None), ("lsof", None))
    ]


def test_alarms_group_across_trials_with_the_graders_and_unlogged_ones(folder):
    repeats = refused() | {"type": "repeats", "severity": "info", "of": "http", "count": 900}
    write(folder / "a", refused(path="/1"), refused(path="/2"), repeats)
    write(folder / "b" / "grader", leak())
    write(folder / "b", refused(), grader={"trial": "first"})
    data, _ = data_and_page(folder)
    shown = ("headline", "count", "unlogged", "trials")
    assert [tuple(map(group.get, shown)) for group in data["alarms"]] == [
        ("Grader: Blocked credential ci-token on its way to evil.test", 1, 0, 1),
        ("Refused request to evil.test:443 (host-not-listed)", 3, 900, 2),
    ]
    assert (data["evidence"], data["totals"]["denied"]) == ({"intact": 2}, 903)


def test_an_event_of_any_type_shows_its_detail_and_fields(folder):
    events = [
        event("pattern", "high", pattern="host-scan", detail="40 hosts"),
        event("approval", state="refused", by="dana"),
        event("containment", "high", action="cut"),
        event("novelty", "dire", detail="Something new.", colour="mauve"),
    ]
    data, page = data_and_page(write(folder, *events))
    text = Page(page).text
    for words in ("host-scan 40 hosts", "refused by: dana", "Containment: cut", "colour: mauve"):
        assert words in text
    assert data["alarms"][-1]["headline"] == "Novelty: Something new."


def test_a_flood_is_cut_and_counted_and_hides_no_rarer_alarm(folder):
    flood = [each for n in range(1600) for each in (allowed(f"/{n}"), refused(f"h{n}.test"))]
    late = [event("pattern", "high", pattern="host-scan"), leak("a.test"), leak("b.test")]
    data, page = data_and_page(write(folder, *flood, *late))
    assert [row["type"] for row in rows_of(data)[-3:]] == ["pattern", "leak", "leak"]
    assert [row["line"] for row in rows_of(data)[-23:]] == list(range(3182, 3205))
    assert data["left_out"]["events"] == {"high": 590, "info": 91}
    assert "Pattern: host-scan" in [group["headline"] for group in data["alarms"][:8]]
    assert data["left_out"]["alarms"] == {"high": 1601 - 198}
    assert "Events: 590 high, 91 info" in page
    assert sum(data["trials"][0]["strip"]["lanes"]["high"].values()) == 1601


@pytest.mark.parametrize(("room", "critical", "lesser"), [(30, 21, 9), (10, 10, 0)])
def test_a_batch_gives_its_room_to_critical_alarms(folder, monkeypatch, room, critical, lesser):
    monkeypatch.setattr(rows, "MAX_ROWS", room)
    monkeypatch.setattr(model, "MAX_TRIALS", 3)
    for number in range(8):
        write(folder / f"a{number}", *(refused(f"h{n}.test") for n in range(20)))
    write(folder / "y", *(leak(f"h{n}.test") for n in range(19)), leak(credential="cloud"))
    write(folder / "z", leak())
    data, page = data_and_page(folder)
    shown = Counter(row["severity"] for at in range(3) for row in rows_of(data, at))
    assert (shown["critical"], shown.total()) == (critical, critical + lesser)
    assert "cloud" in rows_of(data)[-1]["subject"]
    assert rows_of(data, 1)[-1]["type"] == "leak"
    assert (data["totals"]["high"], data["left_out"]["trials"]) == (160, 7)
    assert "The 7 trials that ranked last" in page


def test_a_trial_with_a_critical_alarm_keeps_more_of_its_context(folder, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROWS", 30)
    requests = [allowed(f"/{n}") for n in range(20)]
    write(folder / "a", *requests)
    write(folder / "b", *requests, leak())
    data, _ = data_and_page(folder)
    assert [len(rows_of(data, at)) for at in range(2)] == [22, 8]


def test_an_alarm_beyond_damage_is_shown_and_endless_junk_is_not_read(folder, monkeypatch):
    log = write(folder, leak()) / "events.jsonl"
    first, second = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(first + b"\xff\n" + b"[" * 2**21 + b"\n" + second + b"\n" * 20 + second)
    monkeypatch.setattr(rows, "_MAX_JUNK_LINES", 10)
    data, page = data_and_page(folder)
    assert (data["totals"]["critical"], rows_of(data)[1]["line"]) == (1, 4)
    assert "events.jsonl was not read from line 11 on" in page


def test_fields_of_any_type_or_text_add_no_markup_and_stop_nothing(folder):
    names = [
        *("verdict", "reason", "rule", "host", "port", "path", "method", "detail", "count", "of"),
        *("request", "status", "response_bytes", "credential", "program", "state", "task"),
        *("trial", "ended_by", "exit_code", "score", "labels", "commands", "grader", "seal"),
    ]
    markup = "\"'><img src=x onerror=y>{{ 7*7 }}" + INVISIBLE
    times = ["2026-01-01T00:00:00Z", "0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59Z", markup]
    values = [markup, {markup: markup}, [{"command": [1]}, 2], True, -1, 10**400, float("nan")]
    types = ["http", "response", "leak", "exec", "repeats", markup]
    for number, value in enumerate(values):
        fields = dict.fromkeys([*names, markup], value)
        envelope = {"v": 1, "seq": 1, "trial": markup, "prev": "", "severity": markup}
        events = [fields | envelope | {"type": a, "time": b} for a in types for b in times]
        hostile = write(folder / f"{number}<img>\x1b\u202e\udcff")
        (hostile / "events.jsonl").write_text("".join(json.dumps(each) + "\n" for each in events))
        (hostile / "trial.json").write_text(json.dumps(fields))
    for path in (folder, *sorted(folder.iterdir())[:2]):
        data, page = data_and_page(path)
        assert "intact" not in data["evidence"]
        assert not [tag for tag, names in Page(page).tags if tag == "img" or "onerror" in names]
        assert page.replace("\n", "").replace("\xa0", "").isprintable()
        assert "<img src=x onerror=y>{{ 7*7 }}\\x00\\x1b[2J" in Page(page).text
