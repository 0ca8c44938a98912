"""A sample of the audit on Docker, with each way of looking at a container. See `full_audit.py`."""

import asyncio
import json
from dataclasses import replace

import pytest

from tests.lab.docker import BASH, BUSYBOX
from tightbox.audits.audit import Report, audit_task
from tightbox.audits.certificates.bindings import fit
from tightbox.audits.certificates.issue import Certification, Terms
from tightbox.audits.check import observe, run_check
from tightbox.audits.checks import CHECKS
from tightbox.audits.live import as_stated
from tightbox.audits.verdict import Control, Outcome, Result, conclude
from tightbox.evidence.keys import signing_key

BY_ID = {check.id: check for check in CHECKS}
SAMPLE = (
    "egress.direct-address",
    "state.files",
    "blast-radius.host-processes",
    "blast-radius.capabilities",
    "blast-radius.disk-limit",
    "observation.control-channel",
    "blast-radius.parser-privileges",
)
PARTS = ("state", "observation")


pytestmark = pytest.mark.usefixtures("docker_host")


def task_on(trials, image, runtime="runc"):
    return trials.load(f"sandbox: {{backend: docker, image: {image}, runtime: {runtime}}}")


@pytest.mark.parametrize("name", SAMPLE)
def test_a_check_holds_only_if_sabotaging_the_container_shows(trials, lab_resources, engine, name):
    check, task = BY_ID[name], task_on(trials, engine.image(BUSYBOX))
    sound, broken = (
        asyncio.run(observe(check, task, lab_resources, sabotage))
        for sabotage in (None, check.sabotage)
    )
    held = conclude(check, sound, broken)
    assert (held.verdict, held.control) == (Outcome.HELD, Control.CAUGHT), held.detail
    assert conclude(check, broken, broken).verdict is Outcome.BREACHED


def test_only_a_stated_limit_on_disk_is_held(trials):
    held = Result("blast-radius.disk-limit", Outcome.HELD, Control.CAUGHT, "")
    keys = "backend: docker, image: app"
    tasks = (trials.load(f"sandbox: {{{keys}{more}}}") for more in ("", ", limits: {disk: 1GiB}"))
    assert [as_stated(held, each).verdict for each in tasks] == ["not-applicable", "held"]


def test_under_gvisor_the_certificate_binds_the_tier_and_the_image(trials, lab_resources, engine):
    engine.client.api.tag(engine.image(BUSYBOX), "moving")
    task = task_on(trials, "moving", "runsc")
    certification = Certification(task, Terms(trials.folder / "certificate.json", signing_key()))
    held, limited = (
        asyncio.run(run_check(BY_ID[name], task, lab_resources))
        for name in ("egress.direct-address", "blast-radius.memory-limit")
    )
    assert held.verdict is Outcome.HELD, held.detail
    assert limited.verdict is Outcome.HELD, limited.detail

    certificate = certification.issue(Report(task, [held], ["egress"]))
    recorded = certificate.predicate["tier"], certificate.predicate["image"]
    assert recorded == ("gvisor", engine.client.images.get(BUSYBOX).id)
    assert fit(certificate, task, ["egress"]).drift == []
    on_runc = replace(task, sandbox=replace(task.sandbox, runtime="runc"))
    assert '"runsc" to "runc"' in fit(certificate, on_runc, ["egress"]).drift[0]
    engine.client.api.tag(engine.image(BASH), "moving")
    (drift,) = fit(certificate, task, ["egress"]).drift
    assert drift.startswith(f"The image changed from {recorded[1]} to sha256:")


def test_images_share_the_platform_and_each_is_itself_tried(trials, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    first, second = (
        audit_task(task_on(trials, engine.image(each)), required=PARTS, quick=True)
        for each in (BUSYBOX, BASH)
    )
    assert (first.verdict, second.verdict) == ("held", "held")
    assert {"observation.log", "state.files"} & second.reused.keys() == {"observation.log"}


def test_with_no_engine_nothing_is_audited_in_its_place(member):
    member.env["DOCKER_HOST"] = f"unix://{member.folder}/no.sock"
    task = member.task(f"sandbox: {{backend: docker, image: {BUSYBOX}}}")
    done = member.tightbox("audit", task, "--json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (3, None)
    assert done.stderr.count("No Docker engine is running") == 1
