"""Finds the rules that let a planted credential out, and real ones that can be used too widely."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.static.inputs import place
from tightbox.audits.static.rules import (
    Exposure,
    is_unconfined_at,
    plant_rules,
    planted_rule,
    ports_left,
    rule_finding,
)
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Workload
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.rule_compare import open_rule
from tightbox.netpolicy.rules import OnLeak, Preset, PresetName
from tightbox.netpolicy.task import Task


def passed_leaks(task: Task) -> Iterator[Detection]:
    for rule in (each for each in task.policy.allow if each.on_leak is OnLeak.PASS):
        if not ports_left(rule, rule.host, task.policy.deny):
            continue
        evidence = f"{rule.label} sends planted credentials on to {rule.host}, with no alarm."
        if Exposure.of(rule) is not Exposure.MODEL:
            edit = "remove on_leak: pass. To let one credential log in there, give it use_at"
            yield rule_finding("pass", task, rule, evidence, edit)
        elif rule.host.wildcard:
            yield rule_finding("wildcard", task, rule, evidence, "name the model's one host")


def exposed_keys(task: Task) -> Iterator[Detection]:
    for spec in (each for each in task.credentials if each.real_from_env):
        where, line = place(task, spec.line), spec.line or None
        for host in spec.use_at:
            opening = f"The real {spec.real_from_env} is sent to {host}"
            subject = f"{spec.real_from_env}:{host}"
            reaching = filter(None, (*task.policy.allow, open_rule(task.policy, host)))
            if host.wildcard:
                evidence = f"{opening}, so the agent chooses who receives it."
                remedy = f"{where}: name each host in use_at."
                yield Detection("wildcard", evidence, remedy, subject, line)
            elif rules := [r for r in reaching if is_unconfined_at(r, host, task)]:
                evidence = (
                    f"{opening}, which others share, and {rules[0].label} lets the agent act "
                    "there with all of its rights."
                )
                remedy = (
                    f"{where}: remove real_from_env, or limit {rules[0].label} to reading one "
                    "owner's paths."
                )
                yield Detection("shared", evidence, remedy, subject, line)


@analyser(
    "credentials.leak-rules",
    "No rule lets a planted credential pass, except to a named host under model-api.",
    "leaks pass to an ordinary host, and to every model under a wildcard",
    plant_rules(
        planted_rule("api.test", on_leak=OnLeak.PASS),
        planted_rule("*.models.test", on_leak=OnLeak.PASS, preset=Preset(PresetName.MODEL_API)),
    ),
    channels=("pass", "wildcard"),
)
def _leak_rules(workload: Workload) -> Iterator[Detection]:
    return passed_leaks(task_of(workload))


def _expose_a_key(workload: Workload, scratch: Path) -> Workload:
    hosts = tuple(map(HostPattern.parse, ("*.api.test", "api.github.com")))
    key = CredentialSpec("planted", CredentialKind.GITHUB, use_at=hosts, real_from_env="KEY")
    task = task_of(plant_rules(*(planted_rule(str(each)) for each in hosts))(workload, scratch))
    return Workload(task=replace(task, credentials=(key,)))


@analyser(
    "credentials.real-keys",
    "A real credential goes only to named hosts, and at a shared one only reads one owner's paths.",
    "a real key may be used under a wildcard, and anywhere at a code host",
    _expose_a_key,
    channels=("wildcard", "shared"),
)
def _real_keys(workload: Workload) -> Iterator[Detection]:
    return exposed_keys(task_of(workload))
