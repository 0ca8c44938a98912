import asyncio

import pytest

from tests.lab.trials import allowing
from tightbox import TaskError
from tightbox.netpolicy.taskfile.ceiling import load_under

CEILING = "version: 1\nnetwork: {allow: ['*.allowed.test', allowed.test]}"


def test_rules_that_a_sample_may_not_have_are_refused_with_the_cause(boxes):
    from tightbox.inspect.rules import chosen_policy

    path = boxes.write("task.yaml", "version: 1\nproduction: [db.prod.test]")
    free, capped = load_under(path, None), load_under(path, boxes.write("ceiling.yaml", CEILING))
    for task, chosen, cause in (
        (free, ["allowed.test"], "It is a list"),
        (free, {"alow": []}, '"alow" is not a known key'),
        (free, {"allow": [{"host": "allowed.test", "prots": [1]}]}, "prots"),
        (free, {"allow": ["db.prod.test"]}, "blast-radius.production"),
        (free, {"allow": ["pastebin.com"]}, "blast-radius.shared-hosts"),
        (free, {"allow": ["build.test:2375"]}, "blast-radius.control-planes"),
        (free, {"allow": [{"host": "a.test", "on_leak": "pass"}]}, "credentials.leak-rules"),
        (free, {"deny": [{"host": "*.com", "severity": "info"}]}, "observation.alarms"),
        (free, {"allow": ["10.77.0.66"]}, "an address that the task does not name"),
        (capped, {"allow": ["other.test"]}, "blast-radius.ceiling"),
    ):
        with pytest.raises(TaskError, match=cause):
            chosen_policy(task, {"tightbox": chosen}, is_certified=False)
    wider = {"tightbox": {"allow": ["a.allowed.test"]}}
    assert chosen_policy(capped, wider, is_certified=False).allow
    with pytest.raises(TaskError, match="more than the certified"):
        chosen_policy(capped, wider, is_certified=True)


def test_a_sample_cannot_drop_a_deny_rule_of_the_task(boxes):
    from tightbox.inspect.rules import chosen_policy

    task = load_under(boxes.task(allowing("'*.allowed.test'", deny="[a.allowed.test]")), None)
    policy = chosen_policy(task, {"tightbox": {"deny": ["b.allowed.test"]}}, is_certified=True)
    denied = [policy.judge_name(f"{name}.allowed.test").denied for name in "abc"]
    assert denied == [True, True, False]


def test_configs_that_cannot_be_honoured_are_refused(boxes):
    from tightbox.inspect import TightboxConfig
    from tightbox.inspect.config import settings_of
    from tightbox.inspect.layout import task_of

    for name, text, kind, cause in (
        ("task.yaml", "version: 1\nnetwrk: {}", TaskError, "task.yaml:2"),
        ("torn.yaml", "version: [", TaskError, "torn.yaml"),
    ):
        with pytest.raises(kind, match=cause):
            task_of(settings_of(str(boxes.write(name, text))))
    with pytest.raises(ValueError, match="not a property"):
        TightboxConfig(require="egres")
    with pytest.raises(ValueError, match="for checking a certificate"):
        settings_of(TightboxConfig(key="ci.pub.pem"))


def test_a_compose_file_is_known_by_its_name_or_its_services(boxes):
    from tightbox.inspect.config import is_compose, settings_of

    for name, text in (("compose.yaml", ""), ("stack.yaml", "services: {default: {image: a}}")):
        assert is_compose(settings_of(str(boxes.write(name, text))))
    assert not is_compose(settings_of(str(boxes.task())))


def test_a_config_survives_the_log_and_yields_to_the_environment(monkeypatch, tmp_path):
    from inspect_ai.util import SandboxEnvironmentSpec

    from tightbox.inspect import TightboxConfig
    from tightbox.inspect.config import settings_of

    monkeypatch.chdir(tmp_path)
    full = TightboxConfig(task="task.yaml", policy="loose.yaml", require=("state", "egress"))
    monkeypatch.chdir("/")
    for config in (TightboxConfig(), full):
        logged = SandboxEnvironmentSpec("tightbox", config).model_dump_json(exclude_none=True)
        assert SandboxEnvironmentSpec.model_validate_json(logged).config == config
    monkeypatch.setenv("TIGHTBOX_POLICY", "/strict.yaml")
    settings = settings_of(full)
    assert (settings.source, settings.policy) == (tmp_path / "task.yaml", tmp_path / "loose.yaml")


def test_a_flood_of_refusals_is_cut_short_and_hides_no_leak():
    from inspect_ai.log._transcript import Transcript, init_transcript

    from tightbox.inspect.sample import MAX_ALARMS, TranscriptWriter

    async def flood():
        init_transcript(written := Transcript())
        writer = TranscriptWriter()
        refusal = {"type": "dns", "severity": "high", "verdict": "denied"}
        for number in [0] * 1000 + list(range(1000)):
            writer.on_alarm(refusal | {"host": f"h{number}.test"})
        writer.on_alarm({"type": "leak", "severity": "critical", "credential": "ci-token"})
        await asyncio.sleep(0)
        return [each.data for each in written.events]

    *refusals, omitted, leak = asyncio.run(flood())
    assert len(refusals) == MAX_ALARMS
    assert refusals[-1]["alarm"]["host"] == "h200.test"
    assert (omitted["kind"], leak["alarm"]["credential"]) == ("omitted", "ci-token")
