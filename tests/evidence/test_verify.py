import json
import os
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.evidence.trials import FORMAT_1, write_trial
from tightbox.evidence.folders import LOG_NAME, MOCK_STATE_NAME, SUMMARY_NAME, key_folder
from tightbox.evidence.keys import fingerprint, load_public_key, signing_key
from tightbox.evidence.log import START, LogWriter
from tightbox.evidence.seal import read_sealed, seal
from tightbox.evidence.verify import Verification, verify_trial
from tightbox.netpolicy.severity import Severity


def problems(folder):
    result = verify_trial(folder)
    assert not result.intact
    return "\n".join(result.problems)


def test_untouched_trial_is_intact(sealed):
    assert verify_trial(sealed) == Verification(True, (), 5)
    assert sorted(os.listdir(sealed)) == ["artifacts", LOG_NAME, SUMMARY_NAME]


def test_format_1_verifies_for_ever():
    key = load_public_key(FORMAT_1 / "signer.pub.pem")
    assert verify_trial(FORMAT_1, key) == Verification(True, (), 4)


def test_summary_is_signed_as_it_will_be_read(folder):
    write_trial(folder, ports={443: 1, 80: 2}, argv=("caf\u00e9", "\udc80"), seconds=0.1 + 0.2)
    assert verify_trial(folder).intact


def test_summary_cannot_set_the_seals_fields(folder):
    with pytest.raises(ValueError, match="seal"):
        seal(folder, {"seal": {}}, START, signing_key())


@pytest.mark.parametrize("number", range(1, 6))
def test_edited_line_is_named(sealed, number):
    log = sealed / LOG_NAME
    log.write_text(log.read_text().replace(f"host{number}", "other"))
    assert problems(sealed).startswith(f"events.jsonl:{number}: the line was edited")


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("2345", "events.jsonl:1: event 2 is out of sequence. Lines were removed"),
        ("1245", "events.jsonl:3: event 4 is out of sequence. Lines were removed"),
        ("13245", "events.jsonl:2: event 3 is out of sequence"),
        ("122345", "events.jsonl:3: event 2 is out of sequence. Lines were added"),
        ("123455", "events.jsonl:6: the line was added after the seal"),
        ("1234", "events.jsonl has 4 lines, but 5 were sealed. Its end was cut off"),
        ("", "events.jsonl has 0 lines"),
    ],
)
def test_rearranged_log_is_noticed(sealed, order, expected):
    lines = (sealed / LOG_NAME).read_bytes().splitlines(keepends=True)
    (sealed / LOG_NAME).write_bytes(b"".join(lines[int(number) - 1] for number in order))
    assert problems(sealed).startswith(expected)


@pytest.mark.parametrize("lost", [1, 30])
def test_line_cut_short_is_named(sealed, lost):
    os.truncate(sealed / LOG_NAME, (sealed / LOG_NAME).stat().st_size - lost)
    assert problems(sealed).startswith("events.jsonl:5: the line is cut off")


@pytest.mark.parametrize("name", [LOG_NAME, SUMMARY_NAME])
def test_no_byte_can_change_unnoticed(sealed, name):
    original = (sealed / name).read_bytes()
    with open(sealed / name, "r+b", buffering=0) as file:
        for place, byte in enumerate(original):
            os.pwrite(file.fileno(), bytes([byte ^ 1]), place)
            assert not verify_trial(sealed).intact, place
            os.pwrite(file.fileno(), bytes([byte]), place)
    assert verify_trial(sealed).intact


def test_log_rewritten_with_a_sound_chain_is_noticed(sealed, tmp_path):
    shutil.copy(write_trial(tmp_path / "forged") / LOG_NAME, sealed)
    assert "the whole log was rewritten" in problems(sealed)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"exit_code": 0', '"exit_code": 1'),
        ('"exit_code": 0', '"exit_code": 1, "exit_code": 0'),
        ('"exit_code": 0,', ""),
        ('"count": 5', '"count": 4'),
    ],
)
def test_edited_summary_is_noticed(sealed, old, new):
    summary = sealed / SUMMARY_NAME
    summary.write_text(summary.read_text().replace(old, new))
    assert problems(sealed).startswith("trial.json was edited")


@pytest.mark.parametrize("name", [LOG_NAME, SUMMARY_NAME])
def test_missing_file_is_noticed(sealed, name):
    (sealed / name).unlink()
    assert f"{name} is missing" in problems(sealed)


def test_summary_without_its_seal_is_noticed(sealed):
    (sealed / SUMMARY_NAME).write_text('{"v": 1, "trial": "first", "complete": true}')
    assert problems(sealed) == "trial.json has no seal."


def test_seal_from_another_trial_is_noticed(sealed, tmp_path):
    shutil.copy(write_trial(tmp_path / "other", trial="second") / SUMMARY_NAME, sealed)
    assert "from another trial" in problems(sealed)


def test_strangers_key_counts_only_when_named(folder):
    stranger = Ed25519PrivateKey.generate()
    write_trial(folder, key=stranger)
    assert "not the trusted one" in problems(folder)
    assert not key_folder().exists()
    own = signing_key().public_key()
    assert "not the trusted one" in problems(folder)
    assert verify_trial(folder, stranger.public_key()).intact

    document = json.loads((folder / SUMMARY_NAME).read_text())
    document["seal"]["key"] = fingerprint(own)
    (folder / SUMMARY_NAME).write_text(json.dumps(document))
    assert "signature does not match" in problems(folder)


def test_incomplete_trial_says_why(folder):
    write_trial(folder, complete=False, problem="the proxy died\x1b[2J")
    assert problems(folder) == "The trial's evidence is incomplete: the proxy died\\x1b[2J"


def test_torn_line_is_the_only_problem_after_recovery(folder, log_fd):
    os.write(log_fd, b'{"v":1,')
    log = LogWriter.recover(log_fd, "t")
    log.append("lifecycle", Severity.INFO)
    seal(folder, {"trial": "t", "complete": True}, log.position, signing_key())
    assert problems(folder) == (
        "events.jsonl:1: the line is not an event. It was edited, added or torn."
    )


def sparse_file(path):
    path.touch()
    os.truncate(path, 1 << 33)


HOSTILE = {
    "FIFO": os.mkfifo,
    "folder": os.mkdir,
    "link loop": lambda path: path.symlink_to(path),
    "sparse": sparse_file,
    "deep": lambda path: path.write_text("[" * 500_000 + "\n"),
    "long number": lambda path: path.write_text("9" * 500_000 + "\n"),
    "blank lines": lambda path: path.write_text("\n" * 3_000_000),
    "binary": lambda path: path.write_bytes(b"\xff\xfe\x1b\n"),
    "wrong types": lambda path: path.write_text('{"v": 1, "seq": [], "seal": {"key": 1}}\n'),
}


@pytest.mark.timeout(20)
@pytest.mark.parametrize("name", [LOG_NAME, SUMMARY_NAME])
@pytest.mark.parametrize("make", HOSTILE.values(), ids=HOSTILE)
def test_hostile_file_gets_a_short_answer(sealed, name, make):
    (sealed / name).unlink()
    make(sealed / name)
    answer = problems(sealed)
    assert name in answer
    assert len(answer) < 1000


def test_the_graders_evidence_must_be_that_very_trial(folder, tmp_path):
    write_trial(folder, grader={"trial": "grading"})
    grader = folder / "grader"
    assert "grader is missing" in verify_trial(folder).problems[0]

    grader.symlink_to(write_trial(tmp_path / "elsewhere", "grading"))
    assert verify_trial(folder).problems == ("grader is not a folder.",)

    grader.unlink()
    write_trial(grader, "another")
    assert "another trial" in verify_trial(folder).problems[0]

    grader.rename(tmp_path / "another")
    write_trial(grader, "grading")
    assert verify_trial(folder).intact

    (grader / "events.jsonl").write_bytes(b"")
    assert verify_trial(folder).problems[0].startswith("grader/: events.jsonl has 0 lines")


def test_an_incomplete_grader_is_reported_as_such(folder):
    write_trial(folder, grader={"trial": "grading"})
    write_trial(folder / "grader", "grading", complete=False, problem="the proxy died")
    assert verify_trial(folder).problems == (
        "grader/: The grader's evidence is incomplete: the proxy died",
    )


def test_a_grader_that_never_started_needs_no_folder(folder):
    assert verify_trial(write_trial(folder, grader={"trial": None})).intact


def test_a_seal_that_names_no_trial_is_not_intact(sealed):
    end = read_sealed(sealed, signing_key().public_key())[1]
    seal(sealed, {"complete": True}, end, signing_key())
    assert problems(sealed) == "The seal names no trial."


@pytest.mark.parametrize(
    "entry", [None, [], {"size": 2}, {"size": "2", "sha256": ""}, {"size": 10**20, "sha256": ""}]
)
def test_a_malformed_entry_for_the_mocks_state_is_a_problem(folder, entry):
    write_trial(folder, mock_state=entry)
    (folder / MOCK_STATE_NAME).write_text("{}")
    assert MOCK_STATE_NAME in problems(folder)
