"""Digests and certificate settings are the very ones that release 0.1.0 computed."""

import dataclasses
import shutil

import pytest

import tightbox
from tests.released.samples import SALT, V1, expected, lay_out
from tightbox.audits.certificates.bindings import read_bindings, record_of
from tightbox.audits.certificates.settings import settings_of
from tightbox.batches.plan import Requirements, plan
from tightbox.evidence.alarms.sinks import fingerprint
from tightbox.netpolicy.digest import wire_form
from tightbox.sandboxes.trial.setup import gather_baseline

LOADERS = {"ceiling": tightbox.load_ceiling, "compose": tightbox.load_compose}


@pytest.fixture
def tasks(tmp_path):
    # A certificate spells a path by whether it lies in the task's checkout.
    return shutil.copytree(V1 / "tasks", tmp_path / "tasks")


@pytest.mark.parametrize("name", sorted(path.stem for path in V1.glob("tasks/*.yaml")))
def test_a_file_keeps_its_digest_and_its_settings(tasks, name):
    whole = LOADERS.get(name.partition("-")[0], tightbox.load_task)(tasks / f"{name}.yaml")
    settings = {
        key: [[each.digest, each.text] for each in values]
        for key, values in settings_of(whole, SALT).items()
    }
    assert {"digest": whole.digest} | settings == expected(name)


def test_sinks_keep_their_fingerprints(tasks):
    sinks = tightbox.load_task(tasks / "alarms.yaml").alarms
    assert {
        "alone": [fingerprint(sink) for sink in sinks],
        "with values": [fingerprint(sink, "\u00e9", "") for sink in sinks],
    } == expected("sinks")


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [("Rate", "count seconds burst"), ("Rate", "number seconds"), ("Pace", "count seconds")],
    ids=["new field", "renamed field", "renamed class"],
)
def test_a_part_that_differs_from_its_stored_form_is_an_error(kind, attributes):
    names = attributes.split()
    with pytest.raises(TypeError, match="stored form"):
        wire_form(dataclasses.make_dataclass(kind, names)(*names))


@pytest.mark.parametrize("name", ["task.yaml", "setup.yaml", "rootfs.yaml"])
def test_the_inputs_that_a_snapshot_records_keep_their_digest(tmp_path, name):
    baseline = gather_baseline(tightbox.load_task(lay_out(tmp_path) / name))
    baseline.release()
    assert baseline.as_record()["inputs"] == expected("folders")[name]


def test_a_certified_rootfs_keeps_its_digest(tmp_path, supervisor):
    task = tightbox.load_task(lay_out(tmp_path) / "rootfs.yaml")
    record = record_of(read_bindings(task, SALT, supervisor), str, family=False)
    assert record["baseline"] == expected("folders")["certified rootfs"]


def test_a_build_folder_keeps_its_digest_in_a_batch(tmp_path):
    trial = tightbox.BatchTrial(lay_out(tmp_path) / "build.yaml", "true")
    (planned,) = plan([trial], Requirements(), tmp_path / "out")
    assert planned.loaded.digest == expected("folders")["build.yaml"]
