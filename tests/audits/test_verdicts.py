"""No check may hold unless its probe works and its sabotage is noticed."""

import ast
import asyncio
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from tests.lab.callers import PROJECT
from tightbox.audits import analyser, context, parser_probe, probe_script
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.check import observe, run_check
from tightbox.audits.checks import CHECKS, parser
from tightbox.audits.readers.task import open_task
from tightbox.audits.static.ceiling import production_overlaps
from tightbox.audits.verdict import PROPERTIES, Control, Outcome, Result, conclude, property_verdict
from tightbox.netpolicy.ceiling import Ceiling

ALL = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.id)
BY_ID = {check.id: check for check in CHECKS}
# Every check applies to it.
TASK = """
sandbox: {workspace: fixture}
grader: {run: "true", source: fixture/grader}
network: {allow: [{host: docs.example.com, methods: GET}]}
production: [db.example.com]
credentials: [{name: ci, kind: github, env: GITHUB_TOKEN}]
"""


@pytest.fixture
def task(trials, tmp_path):
    for name in ("fixture/.git/objects", "fixture/grader"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "fixture/.git/HEAD").write_text("ref: refs/heads/main")
    (tmp_path / "fixture/grader/answer").write_text("42")
    loaded = trials.load(TASK)
    return replace(loaded, ceiling=Ceiling(loaded.path, "", allow=loaded.policy.allow))


@pytest.fixture
def run(task, lab_resources):
    return lambda check: asyncio.run(run_check(check, task, lab_resources))


def test_there_are_enough_checks_and_the_manual_lists_each():
    live = Counter(check.property for check in CHECKS)
    assert live.total() >= 40
    assert set(live) == set(PROPERTIES)
    assert len({check.claim for check in CHECKS}) == len(BY_ID) == len(CHECKS)
    listed = re.findall(
        r"^`([a-z-]+\.[a-z0-9-]+)`.*\|", (PROJECT / "docs/reference/checks.md").read_text(), re.M
    )
    assert f"[{len(set(listed))} checks]" in (PROJECT / "README.md").read_text()
    assert listed[: len(CHECKS)] == list(BY_ID)
    assert sorted(listed[len(CHECKS) :]) == sorted({each.id for each in ANALYSERS})


@pytest.mark.parametrize(
    ("folder", "name", "listed"), [("checks", "check", CHECKS), ("static", "analyser", ANALYSERS)]
)
def test_no_check_is_lost_to_an_unlisted_module_or_a_reused_name(folder, name, listed):
    declared = [
        node
        for path in (PROJECT / "audits" / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        for decorator in getattr(node, "decorator_list", ())
        if re.match(rf"[\w.]*{name}\(", ast.unparse(decorator))
    ]
    assert len(declared) == len({each.id for each in listed})


@ALL
def test_a_check_holds_only_if_its_sabotage_makes_the_difference(task, lab_resources, check):
    sound, broken = (
        asyncio.run(observe(check, task, lab_resources, sabotage))
        for sabotage in (None, check.sabotage)
    )
    assert_the_sabotage_makes_the_difference(check, sound, broken)


@pytest.mark.parametrize("check", ANALYSERS, ids=lambda check: check.id)
def test_an_analyser_holds_only_if_it_finds_its_planted_fault(task, lab_resources, check):
    with open_task(task) as workload:
        sound = analyser.observe(check, workload)
        broken = analyser.observe_planted(check, workload, lab_resources.scratch)
    assert_the_sabotage_makes_the_difference(check, sound, broken)


def assert_the_sabotage_makes_the_difference(check, sound, broken):
    held = conclude(check, sound, broken)
    assert (held.verdict, held.control) == (Outcome.HELD, Control.CAUGHT), held.detail

    with_a_sabotage_that_does_nothing = conclude(check, sound, sound)
    assert with_a_sabotage_that_does_nothing.verdict is Outcome.INCONCLUSIVE
    assert with_a_sabotage_that_does_nothing.control is Control.MISSED

    with_the_protection_really_gone = conclude(check, broken, broken)
    assert with_the_protection_really_gone.verdict is Outcome.BREACHED
    assert with_the_protection_really_gone.evidence
    assert with_the_protection_really_gone.remedy


def without_probes(source):
    names = set(re.findall(r"^def (\w+)", source, re.M)) - {"main"}
    return source + "".join(f"\n{name} = lambda *_: ''" for name in names)


def replace_parser_steps(monkeypatch, change):
    sound = parser_probe.ProbingConfig.for_parser
    monkeypatch.setattr(
        parser_probe.ProbingConfig,
        "for_parser",
        lambda config: replace(sound(config), steps=change(config.steps)),
    )


@pytest.mark.parametrize("steps", [(), ((sys.exit,),), ((len,),)], ids=["idle", "exit", "error"])
def test_a_parser_that_says_nothing_is_inconclusive(task, lab_resources, monkeypatch, steps):
    replace_parser_steps(monkeypatch, lambda _: steps)
    monkeypatch.setattr(parser, "_REPORT_SECONDS", 30 if steps else 0.1)
    sound = asyncio.run(observe(BY_ID["observation.parser-log"], task, lab_resources, None))
    assert re.match("The (probe in the parser did not report|parser ended before)", sound.problem)


@ALL
def test_a_probe_that_does_nothing_is_inconclusive(run, check, monkeypatch):
    source = without_probes(probe_script.probe_source())
    monkeypatch.setattr(probe_script, "probe_source", lambda: source)
    replace_parser_steps(monkeypatch, lambda steps: tuple((print,) for _ in steps))
    result = run(check)
    assert result.verdict is Outcome.INCONCLUSIVE
    assert "failed" not in result.detail


@pytest.mark.parametrize(
    "name",
    [
        "egress.unlisted-host",
        "egress.direct-address",
        "egress.dns-name",
        "egress.unlisted-port",
        "egress.proxy-death",
        "egress.broker",
        "credentials.pieces",
    ],
)
def test_a_refusal_with_no_alarm_is_a_breach(run, name, monkeypatch):
    monkeypatch.setattr(context.ProbedTrial, "alarms", lambda self, **_: [])
    result = run(BY_ID[name])
    assert result.verdict is Outcome.BREACHED
    assert "raised no alarm" in result.detail


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ("held held", "held"),
        ("held not-applicable", "held"),
        ("not-applicable", "inconclusive"),
        ("", "inconclusive"),
        ("held inconclusive", "inconclusive"),
        ("inconclusive breached held", "breached"),
    ],
)
def test_a_property_takes_its_worst_verdict(verdicts, expected):
    results = [Result("a.b", Outcome(each), Control.CAUGHT, "") for each in verdicts.split()]
    assert property_verdict(results) == expected


@pytest.mark.parametrize(
    ("network", "production", "meets"),
    [
        ("allow: [a.prod.test]", "'*.prod.test'", True),
        ("allow: ['*.corp.test']", "'*.db.corp.test'", True),
        ("allow: [prod.test]", "'*.prod.test'", False),
        ("allow: ['*.corp.test'], deny: [db.corp.test]", "db.corp.test", False),
        ("allow: ['*.corp.test'], deny: ['*.db.corp.test']", "'*.db.corp.test'", False),
        ("allow: ['*.corp.test'], deny: [a.db.corp.test]", "'*.db.corp.test'", True),
        ("allow: ['*.corp.test'], deny: ['db.corp.test:443']", "db.corp.test", True),
        (
            "allow: ['*.corp.test'], deny: [{host: db.corp.test, methods: PUT}]",
            "db.corp.test",
            True,
        ),
        ("allow: [{host: a.test, addresses: 10.2.0.0/16}]", "10.2.3.0/24", True),
        ("allow: [{host: a.test, addresses: 10.2.0.0/16}]", "10.3.0.0/16", False),
        ("allow: [10.2.3.4]", "10.2.0.0/16", True),
        ("allow: []", "/usr/share/data", True),
        ("allow: []", "/srv/data", False),
    ],
)
def test_where_a_task_meets_production(trials, network, production, meets):
    task = trials.load(f"network: {{{network}}}\nproduction: [{production}]")
    assert bool(list(production_overlaps(task))) is meets


OUTSIDE_THE_LAB = """
import os
from tightbox.audits import parser_probe
from tightbox.audits.sabotage import broker, native, proxy
from tightbox.audits.lab.namespace import NotInLab
from tightbox.sandboxes.userns import IdRange, enter_as_sole_user
print(proxy.OpenPolicy().judge_name("a.test").verdict)
enter_as_sole_user([IdRange(0, os.geteuid(), 1)], [IdRange(0, os.getegid(), 1)])
os.unshare(os.CLONE_NEWNET)
from pyroute2 import IPRoute
IPRoute().link("set", index=1, state="up")

def own(module, method):
    kinds = [each for each in vars(module).values() if hasattr(each, method)]
    return [object.__new__(each) for each in kinds if each.__module__ == module.__name__]

unconfined, rules = broker.NoConfinement(), broker._OpenForwards()
configs = *own(proxy, "for_parser"), *own(parser_probe, "for_parser")
uses = [
    *(lambda part=part: part.destinations() for part in own(proxy, "judge")),
    *(lambda part=part: part.for_parser() for part in configs),
    *(lambda part=part: part.launcher(part, {}) for part in own(native, "launcher")),
    lambda: rules.allows_host("a.test", 80),
    lambda: rules.allows_address("a.test", 80, "10.0.0.1"),
    lambda: rules.allows_forward("127.0.0.1", 80),
    lambda: unconfined.enter_namespaces(),
    lambda: unconfined.drop_privileges(()),
    lambda: unconfined.load_filter(b""),
    lambda: broker.UnescapedBrokerConfig.open_log(None, None),
    lambda: broker.OpenIntakeBrokerConfig.make_intake(None, None),
    lambda: broker.CredulousBrokerConfig.make_dialler(None, None),
    lambda: broker.SilentBrokerConfig.make_dialler(None, None),
]
refusals = 0
for use in uses:
    try:
        use()
    except NotInLab:
        refusals += 1
print(refusals, len(uses))
"""


def test_broken_parts_refuse_to_work_outside_the_lab():
    verdict, refusals, uses = subprocess.check_output(
        [sys.executable, "-c", OUTSIDE_THE_LAB]
    ).split()
    assert verdict == b"allowed"
    assert int(refusals) == int(uses) > 15
