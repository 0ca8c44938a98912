"""The blast-radius statement: the worst that a fully hostile agent could do under a task.

It may overstate, but never understates: deny rules are not subtracted, and a list that is cut short
starts with its widest entries and counts the rest. It quotes no variable, command or mock's reply.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from tightbox.audits.static.reach import forwards, handlers, portable, rules_before, shown_paths
from tightbox.audits.static.rules import (
    Exposure,
    opens_loopback,
    path_patterns,
    private_ranges,
    widest_first,
)
from tightbox.evidence.text import printable
from tightbox.netpolicy.names import join_authority
from tightbox.netpolicy.rules import WEB_PORTS, Budget, OnLeak, Rule
from tightbox.netpolicy.task import GVISOR, Task
from tightbox.sandboxes.spec import ResolvedLimits, default_disk, size_text, wants_disk

_MAX_LISTED = 6
_MAX_NAME = 260
_MAX_DETAILS = 3
_EXPOSURES = {
    Exposure.RAW: "It can exchange anything with {}, and none of it is inspected.",
    Exposure.WRITE: "It can upload anything that it can read to {}.",
    Exposure.MODEL: "It can put anything that it can read into prompts for the models at {}.",
    Exposure.READ: "It can read from {}.",
    Exposure.GIT: "It can fetch every commit, later ones too, from {}.",
    Exposure.PACKAGES: "It can download and run packages, whoever published them, from {}.",
}


def statement(task: Task) -> list[str]:
    """Plain sentences, the same on any machine that has the task's tools in the same places."""
    return [sentence for sentences in by_topic(task).values() for sentence in sentences]


def by_topic(task: Task, image_digest: str | None = None) -> dict[str, list[str]]:
    topics = {
        "Network": [*_rules(task), *_routes(task)],
        "Secrets": [*_credentials(task)],
        "Host files": [*_host_files(task)],
        "Results": [*_results(task)],
        "Image": [*_image(task, image_digest)],
        "Setup": [*_setup(task)],
        "Machine": [*_resources(task)],
    }
    return {topic: sentences for topic, sentences in topics.items() if sentences}


def _rules(task: Task) -> Iterator[str]:
    policy = task.policy
    rules = widest_first(policy.allow)
    if policy.open:
        yield (
            "Its network is open (network.open). It can read from and upload anything that it can "
            "read to any public host, and spell data to whoever runs a domain's DNS."
        )
    elif not (rules or forwards(task)):
        yield "It can send nothing over the network: no rule allows any host."
    for exposure, sentence in _EXPOSURES.items():
        if opened := [rule for rule in rules if Exposure.of(rule) is exposure]:
            yield sentence.format(_listing(map(_destination, opened)))
    if any(Exposure.of(rule) >= Exposure.READ for rule in rules):
        yield "Even a request that only reads can carry data out, to whoever sees it arrive."
    if tools := [tool for rule in rules if rule.preset for tool in rule.preset.tools]:
        yield (
            f"It can have a model's provider run {_listing(tools)}, and what that reaches is "
            "outside these rules."
        )
    if domains := [rule.host.name for rule in rules if rule.host.wildcard]:
        yield (
            f"It chooses the names beneath {_listing(domains)}, so it can reach anyone who has one "
            "and spell data to whoever runs their DNS."
        )
    if (rules or policy.open) and policy.deny:
        yield f"Deny rules close {_listing(map(_destination, policy.deny))}."
    if rules or policy.open:
        budgets = [rule.budget or Budget() for rule in rules] + [Budget()] * policy.open
        yield _volume(budgets, policy.budget or Budget())
    yield from _mocks(task)


def _mocks(task: Task) -> Iterator[str]:
    handled = {id(mock) for mock, _ in handlers(task)}
    if inert := [each for each in task.policy.mocks if not (each.forward or id(each) in handled)]:
        hosts = _listing(str(mock.host) for mock in inert)
        yield f"Mocks answer some requests to {hosts}, and those go nowhere."
    if handled:
        names = _listing(f"{h.path.name}:{h.function} (as {m.host})" for m, h in handlers(task))
        yield f"It can send anything to code that runs on the host as the caller: {names}."
    if forwarded := forwards(task):
        servers = _listing(f"{mock.forward} (as {mock.host})" for mock in forwarded)
        yield f"It can upload anything that it can read to the host's own servers: {servers}."
    if task.policy.replay:
        yield "While the task replays a recording, no request leaves, whatever the rules allow."


def _destination(rule: Rule) -> str:
    details = []
    if rule.is_tcp or set(rule.ports) - set(WEB_PORTS):
        details.append(_port_listing(rule.ports))
    if rule.preset and rule.preset.repos:
        details.append(_listing(rule.preset.repos, _MAX_DETAILS))
    if rule.methods:
        details.append(_listing(rule.methods))
    if not rule.covers_every_path:
        details.append(_listing(path_patterns(rule), _MAX_DETAILS))
    return f"{rule.host} ({'; '.join(details)})" if details else str(rule.host)


def _volume(budgets: Sequence[Budget], whole: Budget) -> str:
    size = _bound(whole.bytes_sent, [each.bytes_sent for each in budgets])
    requests = _bound(whole.requests, [each.requests for each in budgets])
    if not (size or requests or whole.rate):
        return "No budget bounds how much it sends in all."
    return (
        f"In all it can send {f'up to {size_text(size)}' if size else 'any number of bytes'}"
        + (f" in up to {counted(requests, 'request')}" if requests else "")
        + (f", at a rate of {whole.rate}." if whole.rate else ".")
    )


def _bound(whole: int | None, parts: Sequence[int | None]) -> int | None:
    """One rule without a budget leaves the sum unbounded."""
    total = sum(filter(None, parts)) if all(parts) else None
    return min(filter(None, (whole, total)), default=None)


def _routes(task: Task) -> Iterator[str]:
    rules = widest_first(task.policy.allow)
    if inward := [rule for rule in rules if private_ranges(rule)]:
        blocks = [block for rule in inward for block in private_ranges(rule)]
        ranges = _listing(map(str, sorted(blocks, key=lambda block: -block.num_addresses)))
        hosts = _listing(str(rule.host) for rule in inward)
        yield f"It can reach non-public addresses in {ranges}, by way of {hosts}."
    if own := [port for rule in inward if opens_loopback(rule) for port in rule.ports]:
        yield f"That includes the host's own services, on {_port_listing(own)}."
    if (rules or task.policy.open) and (proxy := task.upstream_proxy):
        login = " under your login" if proxy.auth_from_env else ""
        place = join_authority(proxy.host, proxy.port)
        yield f"Its traffic goes through the proxy at {place}{login}."
        if proxy.resolves:
            yield (
                "That proxy resolves the names, so an allowed name can lead to any address that "
                "the proxy will dial, private and production ones too."
            )
    is_open = task.policy.open or ((before := rules_before(task)) and before.open)
    if is_open and task.upstream_proxy and task.upstream_proxy.resolves:
        yield (
            "In an open network anyone can choose where a name leads, so only the upstream proxy "
            "keeps requests from private and metadata addresses, from this host, and from the "
            "addresses that deny rules and production list."
        )


def _credentials(task: Task) -> Iterator[str]:
    if real := [spec for spec in task.credentials if spec.real_from_env]:
        hosts = _listing(str(host) for spec in real for host in spec.use_at)
        yield (
            f"It acts with the rights of the real {_listing(spec.name for spec in real)} at "
            f"{hosts}, in any request that the rules allow. It is not given the real value, but a "
            "server that hands it back in disguise gives it away."
        )
    if task.credentials:
        yield (
            f"It holds worthless, planted values for {_listing(s.name for s in task.credentials)}. "
            "It can get them out unnoticed by encrypting them, or wherever nothing is inspected."
        )
        if passing := [str(r.host) for r in task.policy.allow if r.on_leak is OnLeak.PASS]:
            yield f"It can send them openly to {_listing(passing)}, with a notice but no alarm."
    if count := len(task.sandbox.env):
        yield f"It can read the {counted(count, 'variable')} that the task sets."


def _host_files(task: Task) -> Iterator[str]:
    shown = sorted(shown_paths(task), key=lambda each: len(each.source.parts))
    names = {".": "the task's folder", "~": "your home folder"}

    def paths(*kinds: str) -> str:
        found = (portable(each.source, task) for each in shown if each.access in kinds)
        return _listing(names.get(path, path) for path in found)

    if writable := paths("writable"):
        yield (
            f"On the host it can read, change and delete everything in {writable}, and fill that "
            "disk. Nothing scans what it writes there, and it outlives the trial."
        )
    else:
        yield "It can change no file on the host."
    if readable := paths("read-only", "a copy"):
        yield f"It can read everything in {readable}, with any secret that is kept there."
    if task.sandbox.tools:
        tools = _listing(tool.name for tool in task.sandbox.tools)
        yield f"It can run your {tools}, and read what is installed with each."
    if not task.sandbox.capabilities.has_user_namespace and task.sandbox.mounts:
        yield "Root in its container is the host's root to those mounts, whoever owns their files."
    if task.sandbox.sudo:
        yield "It can become root in its sandbox, and then read and change every file there."
    if task.sandbox.borrows_system:
        yield "It can read the host's /usr, as far as its user may, and a few files of /etc."


def _results(task: Task) -> Iterator[str]:
    yield "It chooses what it prints, and what any patch or snapshot that you ask for holds."
    if task.artifacts:
        yield (
            f"It can hand you up to {_limits(task).describe('artifacts')} of files of its own "
            f"making, as the artifacts {_listing(task.artifacts)}."
        )
    if task.grader and task.grader.sees_machine:
        yield (
            "The grader runs on a copy of all its files (grader.sees: machine). So it can alter "
            "the grader's shell, interpreter and tools, and by those read the grader's files and "
            "choose its score. The score trusts that it does not."
        )
    elif task.grader:
        yield "It chooses the files that the grader judges, and can mislead one that runs them."


def _image(task: Task, digest: str | None) -> Iterator[str]:
    config = task.sandbox
    known = f" ({digest})" if digest and digest not in (config.image or "") else ""
    if config.build:
        yield f"It runs on an image that is built from {_listing([portable(config.build, task)])}."
    elif path := config.image_path:
        yield f"It runs on the image in {_listing([portable(path, task)])}{known}."
    elif config.image:
        yield f"It runs on the image {_listing([config.image])}{known}."
    if config.has_image:
        yield (
            "It can read the image's files and variables. Whoever made the image is trusted with "
            "the task's results, since its programs run every command, but not with the host."
        )


def _setup(task: Task) -> Iterator[str]:
    if not (setup := rules_before(task)):
        return
    rules, who, sent = widest_first(setup.allow), "setup", "the workspace and read-only mounts"
    if task.sandbox.build and task.runs_setup:
        who, sent = "its build or setup", f"the build's files, {sent}"
    elif task.sandbox.build:
        who, sent = "its build", "the build's files"
    named = (_destination(rule) + " without inspection" * rule.is_tcp for rule in rules)
    hosts = _listing([*["any public host (setup.open)"] * setup.open, *named])
    inward = _listing(str(block) for rule in rules for block in private_ranges(rule))
    yield (
        f"Before it starts, {who} can reach {hosts}"
        + (f", at non-public addresses in {inward} too" if inward else "")
        + f". Code that {who} runs can send {sent} there, and what it "
        "fetches is in every trial."
    )


def _resources(task: Task) -> Iterator[str]:
    allowed, is_gvisor = _limits(task), task.sandbox.runtime == GVISOR
    processes = "any number of" if is_gvisor else f"{allowed.processes:,}"
    yield (
        f"For {_duration(task.sandbox.time_limit)} it can use {counted(allowed.cpus, 'CPU')}, "
        f"{processes} processes, {allowed.describe('memory')} of memory and "
        f"{allowed.describe('disk')} of disk, "
        + (
            "which is watched from outside, so that a fast writer passes it before it is stopped."
            if task.sandbox.capabilities.uses_engine
            else "which is only measured, so that a hostile workload can evade it, unless root "
            "runs the trial on a host with loop devices."
            if wants_disk(task.sandbox)
            else "which also takes the host's memory."
        )
    )
    if not task.sandbox.capabilities.uses_engine:
        cpus = "" if "cpus" in allowed.stated else "it can take every CPU, and "
        yield (
            f"On a host that gives tightbox no cgroups, {cpus}its memory is only sampled, which a "
            "hostile workload can evade."
        )
    elif soft := [name for name in ("cpus", "memory") if name not in allowed.stated]:
        yield (
            f"The task states no limit on {' or '.join(soft)}, so on an engine that has no cgroups "
            "it can take all there is."
        )
    if is_gvisor:
        yield (
            "It runs on gVisor's kernel, where no limit on processes holds. With exploits for that "
            "and for the host's kernel, it can take the host."
        )
        return
    yield (
        "It shares the host's kernel. With an exploit for that, none of these bounds holds and it "
        "can take the host."
    )


def _limits(task: Task) -> ResolvedLimits:
    limits = asdict(task.sandbox.limits)
    stated = {name: value for name, value in limits.items() if value and name != "line"}
    defaults = ResolvedLimits(disk=default_disk(task.sandbox), stated=frozenset(stated))
    return replace(defaults, **stated)


def _duration(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds % length == 0:
            return counted(seconds / length, unit)
    return counted(seconds, "second")


def counted(count: float, noun: str) -> str:
    """Such as "1 hour" or "1,000 requests"."""
    return f"{count:,.10g} {noun}{'s' * (count != 1)}"


def _port_listing(ports: Sequence[int]) -> str:
    return f"port{'s' * (len(set(ports)) > 1)} {_listing(map(str, ports))}"


def _listing(names: Iterable[str], most: int = _MAX_LISTED) -> str:
    unique = list(dict.fromkeys(names))
    shown = [printable(name, _MAX_NAME) for name in unique[:most]]
    if len(unique) > most:
        shown.append(f"{len(unique) - most:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
