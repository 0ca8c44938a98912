"""What a node returns may be hostile."""

import io
import json
import tarfile

import pytest

from tightbox import BatchTrial, EvidenceError
from tightbox.batches.plan import Requirements, plan
from tightbox.batches.ray import download
from tightbox.batches.ray.download import unpack
from tightbox.evidence.alarms.dispatcher import Dispatcher
from tightbox.evidence.alarms.sinks import open_sinks


def archive_of(*members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, "..", 0o4777
            archive.addfile(member, io.BytesIO())
    file.seek(0)
    return file


SOUND = [("trial.json", tarfile.REGTYPE), ("artifacts", tarfile.DIRTYPE)]


def test_sound_archive_is_unpacked_without_its_modes(tmp_path):
    unpack(archive_of(*SOUND, ("artifacts/a", tarfile.REGTYPE)), tmp_path)
    assert (tmp_path / "trial.json").exists()
    assert (tmp_path / "artifacts/a").stat().st_mode & 0o7777 == 0o600


@pytest.mark.parametrize(
    "member",
    [
        ("../outside", tarfile.REGTYPE),
        ("artifacts/../../outside", tarfile.REGTYPE),
        ("artifacts/link", tarfile.SYMTYPE),
        ("artifacts/link", tarfile.LNKTYPE),
        ("artifacts/pipe", tarfile.FIFOTYPE),
        ("artifacts/sparse", tarfile.GNUTYPE_SPARSE),
        ("node.json", tarfile.REGTYPE),
        ("events.jsonl", tarfile.REGTYPE),
        ("trial.json", tarfile.REGTYPE),
    ],
)
def test_hostile_member_is_refused_and_leaves_no_seal(tmp_path, member):
    (folder := tmp_path / "trial").mkdir()
    with pytest.raises(EvidenceError):
        unpack(archive_of(*SOUND, member), folder)
    names = {path.name for path in tmp_path.rglob("*")}
    assert names == {"trial", "artifacts", ".trial.json.received"}


def test_log_of_a_lost_node_is_bounded_kept_and_an_alarm(boxes, monkeypatch):
    monkeypatch.setattr(download, "ROOM_BESIDE_ARTIFACTS", 0)
    task = boxes.task("alarms: [{file: alarms.jsonl}]", "sandbox: {limits: {artifacts: 1MiB}}")
    (planned,) = plan([BatchTrial(task, "true")], Requirements(), folder := boxes.folder / "out")
    sinks, dispatcher = open_sinks(planned.loaded.task.sinks), Dispatcher()
    start = {"v": 1, "seq": 1, "time": "2026-01-01T00:00:00Z", "trial": "t", "prev": "0" * 64}
    line = json.dumps(start | {"type": "lifecycle", "severity": "info"}).encode() + b"\n"

    receiver = download.EvidenceReceiver(planned, folder, sinks, dispatcher)
    receiver.begin("node", "key")
    receiver.add_to_log(line)
    with pytest.raises(EvidenceError, match="more than a trial can hold"):
        receiver.add_to_archive(bytes(1 << 20))
    receiver.close()
    dispatcher.close(30)

    assert (folder / "events.jsonl").read_bytes() == line
    message = json.loads((boxes.folder / "alarms.jsonl").read_text())
    assert (message["machine"], message["event"]["state"]) == ("node", "abandoned")
