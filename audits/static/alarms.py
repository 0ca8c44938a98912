"""Finds where a task silences its alarms, or leaves them within the agent's reach."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.static.inputs import place
from tightbox.audits.static.private_networks import CONTROL_HOSTS
from tightbox.audits.static.public_hosts import HUB, REGISTRY, is_suffix, public_hosts_within
from tightbox.audits.static.reach import portable, shown_paths
from tightbox.audits.static.rules import planted_rule, spelling, writes
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Workload
from tightbox.netpolicy.addresses import destination_of, is_metadata
from tightbox.netpolicy.index.entries import indexed
from tightbox.netpolicy.names import HostPattern, is_address, normalise_host
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.reactions import Thresholds
from tightbox.netpolicy.rule_compare import covering, may_overlap, open_rule
from tightbox.netpolicy.rules import Rule
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.sinks import Sink, SinkKind
from tightbox.netpolicy.task import Mount, SandboxConfig, Task
from tightbox.netpolicy.taskfile.document import line_of_key

CHECK = "observation.alarms"
# `loop` is left out: it shows an agent that is stuck, and not one that is getting out.
_WATCHED = ("host_scan", "port_scan", "dns_data")
_MOST_TIMES_THE_DEFAULT = 5


def silenced_alarms(task: Task) -> Iterator[Detection]:
    for rule in (each for each in task.policy.deny if not each.severity.is_alarm):
        # Of the rules that match a request, the most severe decides.
        if (hidden := _hidden_by(rule, task)) and not any(
            each.severity.is_alarm for each in covering(task.policy.deny, rule)
        ):
            evidence = f"{rule.label} refuses {rule.host} with no alarm, and that covers {hidden}."
            remedy = (
                f"{place(task, rule.line)}: remove the severity of {rule.label}, or name only the "
                "hosts and paths whose noise you expect."
            )
            yield Detection("rule", evidence, remedy, f"deny:{spelling(rule)}", rule.line or None)
    for name in _WATCHED:
        value, most = getattr(task.patterns, name), getattr(Thresholds(), name)
        if value is None or value > most * _MOST_TIMES_THE_DEFAULT:
            line, stated = line_of_key(task.path, "patterns", name), value or "off"
            evidence = f"patterns.{name} is {stated}, so that pattern goes unnoticed."
            remedy = (
                f"{place(task, line)}: remove patterns.{name}, or set it to at most "
                f"{most * _MOST_TIMES_THE_DEFAULT}."
            )
            yield Detection("pattern", evidence, remedy, f"patterns.{name}:{stated}", line)


def _hidden_by(rule: Rule, task: Task) -> str | None:
    """What a quiet rule covers beyond one owner's telemetry, if anything."""
    if is_suffix(rule.host):
        return "domains of every owner"
    if is_address(rule.host.name):
        if is_metadata(rule.host.name):
            return "a cloud's metadata service"
        if any(destination_of(rule.host.name) in block for block in task.production.ranges):
            return "production"
    for host, what in CONTROL_HOSTS.items():
        if host.overlaps(rule.host):
            return what
    if any(map(rule.host.overlaps, task.production.hosts)):
        return "production"
    for layer in task.ceiling.layers if task.ceiling else ():
        denials = indexed(layer.deny).outline_overlapping(rule.host, rule.ports)
        if any(each.severity.is_alarm and may_overlap(each, rule) for each in denials):
            return "what the ceiling denies with an alarm"
    # Package tools and model libraries call home to these, to look for updates.
    public = (each for each in public_hosts_within(rule.host) if each.kind not in (HUB, REGISTRY))
    for each in public:
        if each.is_anyones or (each.keeps_writes and rule.covers_every_path):
            return f"{each.host} ({each.kind})"
    return None


def exposed_sinks(task: Task) -> Iterator[Detection]:
    for sink in task.alarms:
        where, line = place(task, sink.line), sink.line or None
        if path := sink.path:
            for each in (each for each in shown_paths(task) if each.overlaps(path.resolve())):
                evidence = f"Alarms are kept in {path}, which the agent finds in {each.describe()}."
                remedy = f"{where}: keep the file outside the workspace and the mounts."
                yield Detection("sink", evidence, remedy, f"file:{portable(path, task)}", line)
        elif host := _forgeable_at(sink, task):
            evidence = f"The agent can write to {host}, and so forge this {sink.kind}'s messages."
            remedy = f"{where}: send alarms to another host, or sign them with secret_from_env."
            yield Detection("sink", evidence, remedy, f"{sink.kind}:{host}", line)


def _forgeable_at(sink: Sink, task: Task) -> HostPattern | None:
    if sink.kind is not SinkKind.WEBHOOK or sink.secret_from_env or not sink.url:
        return None
    url = urlsplit(sink.url)
    host = HostPattern(normalise_host(url.hostname or ""))
    port = url.port or (443 if url.scheme == "https" else 80)
    rules = [each for each in task.policy.allow if each.host.overlaps(host) and port in each.ports]
    rules += filter(None, [open_rule(task.policy, host, (port,))])
    return host if any(writes(r, host, task.policy.deny) for r in rules if not r.preset) else None


def _silence(workload: Workload, scratch: Path) -> Workload:
    planted = replace(
        task_of(workload),
        sandbox=SandboxConfig(mounts=(Mount(scratch.resolve(), "/planted", writable=True),)),
        policy=Policy(deny=[planted_rule("*.com", severity=Severity.INFO)]),
        patterns=Thresholds(host_scan=None),
        alarms=(Sink(SinkKind.FILE, path=scratch / "alarms.jsonl"),),
    )
    return Workload(task=planted)


@analyser(
    CHECK,
    "No wide deny rule or threshold silences alarms, and the agent can reach no sink.",
    "all of .com is refused quietly, a pattern is off, and a sink's file is mounted",
    _silence,
    channels=("rule", "pattern", "sink"),
)
def _alarms(workload: Workload) -> Iterator[Detection]:
    yield from silenced_alarms(task := task_of(workload))
    yield from exposed_sinks(task)
