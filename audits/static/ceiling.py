"""Finds where a task asks for more than its ceiling gives, or reaches its `production` list."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from ipaddress import ip_address, ip_network
from itertools import chain, product
from pathlib import Path

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.static import alarms
from tightbox.audits.static.demands import runtime_of, unmet_demands
from tightbox.audits.static.inputs import place
from tightbox.audits.static.mount_bounds import beyond_ceiling, in_production
from tightbox.audits.static.reach import (
    forwards,
    handlers,
    mounts_of,
    portable,
    served_files,
    shown_paths,
)
from tightbox.audits.static.rules import ports_left
from tightbox.audits.verdict import Detection, Finding, Inconclusive, NotApplicable, findings_of
from tightbox.audits.workload import Access, Place, Tree, Workload
from tightbox.netpolicy.ceiling import TIERS, Ceiling, Maximum
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.digest import digest_of
from tightbox.netpolicy.index.entries import Entries, indexed
from tightbox.netpolicy.mocks.spec import Forward, Handler
from tightbox.netpolicy.names import HostPattern, is_address
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rule_compare import (
    budget_within,
    host_covers,
    open_overreaches,
    overreaches,
)
from tightbox.netpolicy.rules import Mock, Rule
from tightbox.netpolicy.site import Production, UpstreamProxy
from tightbox.netpolicy.task import Mount, SandboxConfig, Task, Tool, parts_of, readable_under
from tightbox.netpolicy.taskfile.document import line_of_key
from tightbox.sandboxes.baseline.git_folders import find_checkouts, markers_in
from tightbox.sandboxes.baseline.host_system import borrowed_folders
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.system.layout import GRADER_FOLDER

_MAX_SUBJECT = 400
_MAX_SHOWN = 20
_OF_SANDBOX = ("mount", "copy", "tool", "sudo")
_OF_DEMANDS = ("tier", "image", "limit")
_OF_MOCKS = ("mock file", "handler", "forward")


def production_overlaps(task: Task) -> Iterator[Detection]:
    ruled = [(rule, task.policy.deny) for rule in task.policy.allow]
    if task.setup:
        ruled += product(task.setup.allow, [indexed(task.setup.deny)])
    for rule, denials in ruled:
        yield from _of_rule(task, rule, denials)
    for mock, block in product(forwards(task), task.production.ranges):
        if mock.forward and ip_address(mock.forward.address) in block:
            evidence = f"{mock.label} forwards to {mock.forward}, which meets {block}."
            remedy = f"{place(task, mock.line)}: remove the forward."
            yield Detection("range", evidence, remedy, f"{mock.forward} meets {block}", mock.line)
    for (key, file, line), path in product(served_files(task), task.production.paths):
        if file.is_relative_to(path.resolve()):
            evidence = f"{key} serves {file}, which meets {path}."
            subject = f"{portable(file, task)} (served) meets {portable(path, task)}"
            remedy = f"{place(task, line)}: serve another file."
            yield Detection("path", evidence, remedy, subject, line or None)
    shown = shown_paths(task) if task.production.paths else []
    if task.grader and (source := task.grader.source):
        # The grader may run the agent's code.
        where, name = Place(task.path, task.grader.line), portable(source, task)
        shown.append(Tree("grader", source, GRADER_FOLDER, Access.COPY, name, where))
    yield from in_production(shown, task.production.paths, task)
    for path in task.production.paths:
        real, spelt = path.resolve(), portable(path, task)
        for folder in map(Path, borrowed_folders() if task.sandbox.borrows_system else ()):
            if real.is_relative_to(folder) or folder.is_relative_to(real):
                evidence = f"{path} meets {folder}, whose public files every sandbox can read."
                remedy = f"Keep production data out of {folder}."
                yield Detection("path", evidence, remedy, f"{folder} meets {spelt}")


def _subject(rule: Rule, *more: object) -> str:
    """All that a rule allows, but not its place in the list. Widening the rule changes it."""
    parts = (rule.label.partition("[")[0], rule, *more)
    words = " ".join(each.describe() if isinstance(each, Rule) else str(each) for each in parts)
    # With no comma it can be pasted into YAML as it is.
    subject = words.replace(", ", " ")
    if len(subject) <= _MAX_SUBJECT:
        return subject
    return f"{subject[:_MAX_SUBJECT]} {hashlib.sha256(ascii(subject).encode()).hexdigest()}"


def excess_id(rule: Rule) -> str:
    """The id of the finding that a ceiling does not grant this rule."""
    return f"blast-radius.ceiling:{_subject(rule)}"


def _of_rule(task: Task, rule: Rule, denials: Entries[Rule]) -> Iterator[Detection]:
    narrow, line = f"{place(task, rule.line)}: narrow {rule.label}", rule.line or None
    for host in task.production.hosts:
        if rule.host.overlaps(host) and ports_left(rule, host, denials):
            evidence = f"{rule.label} allows {rule.host}, which meets {host}."
            remedy = f"{narrow}, or add a deny rule. The proxy refuses {host} meanwhile."
            yield Detection("host", evidence, remedy, _subject(rule, "meets", host), line)
    named = [ip_network(rule.host.name)] if is_address(rule.host.name) else []
    for opened, block in product((*rule.addresses, *named), task.production.ranges):
        if opened.version == block.version and opened.overlaps(block):
            evidence = f"{rule.label} opens {opened}, which meets {block}."
            yield Detection("range", evidence, f"{narrow}.", _subject(rule, "meets", block), line)


def unwaived_findings(task: Task) -> list[Finding]:
    """What the checks of the ceiling and of production would report. Nothing is started."""
    waivers = task.waivers_in_force
    parts = parts_of(task).values()
    finders = {"blast-radius.ceiling": excesses, "blast-radius.production": production_overlaps}
    found: list[Finding] = []
    for check, find in finders.items():
        found += findings_of(check, chain(*map(find, parts)), waivers)
    return [each for each in found if not each.waiver]


def barring_findings(task: Task) -> list[Finding]:
    """What keeps a task from starting. With no ceiling, that is what no proxy could refuse."""
    if task.ceiling:
        return unwaived_findings(task)
    overlaps = chain.from_iterable(map(production_overlaps, parts_of(task).values()))
    shown = (each for each in overlaps if each.channel == "path")
    found = findings_of("blast-radius.production", shown, task.waivers_in_force)
    return [each for each in found if not each.waiver]


def refuse_if_barred(task: Task) -> None:
    refuse_findings(task, barring_findings(task), "The task")


def refuse_findings(task: Task, findings: Sequence[Finding], what: str) -> None:
    if not findings:
        return
    limit = task.ceiling.describe() if task.ceiling else "its production list"
    lines = [f"{each.evidence} {each.remedy} Finding: {each.id}" for each in findings[:_MAX_SHOWN]]
    lines += [f"and {len(findings) - _MAX_SHOWN} more."] * (len(findings) > _MAX_SHOWN)
    raise SandboxError("\n  ".join([f"{what} goes beyond {limit}:", *lines, *task.ignored_waivers]))


def excesses(task: Task) -> Iterator[Detection]:
    """Where a task asks for more than any of its ceilings gives."""
    for layer in task.ceiling.layers if task.ceiling else ():
        waivers = layer.own_waivers([task.path])
        for each in _beyond(replace(task, ceiling=layer), layer):
            yield replace(each, waivers=waivers)


def _beyond(task: Task, ceiling: Ceiling) -> Iterator[Detection]:
    for find in (_of_rules, _of_mounts, _of_copies, _of_mocks, _of_secrets, _of_upstream):
        yield from find(task, ceiling)
    if task.sandbox.sudo and not ceiling.may_sudo:
        evidence = "sandbox.sudo lets the workload become root inside, which the ceiling does not."
        line = line_of_key(task.path, "sandbox", "sudo")
        yield _excess(task, "sudo", "sandbox.sudo", line, evidence, "remove sandbox.sudo")
    yield from _of_sinks(task)
    yield from _of_silence(task)
    for each in unmet_demands(runtime_of(task), ceiling):
        subject = str(each.subject)
        line = line_of_key(task.path, *subject.partition(" ")[0].split("."))
        yield _excess(task, each.channel, subject, line, each.evidence, str(each.remedy))


def _excess(
    task: Task, channel: str, subject: str, line: int | None, evidence: str, remedy: str
) -> Detection:
    owners = f"the owners of {task.ceiling.path}" if task.ceiling else "its owners"
    remedy = f"{place(task, line)}: {remedy}, or ask {owners} to allow it."
    return Detection(channel, evidence, remedy, subject, line or None)


def _of_rules(task: Task, ceiling: Ceiling) -> Iterator[Detection]:
    phases = [(task.policy, ceiling.allow, ceiling.deny, ceiling.open_except(in_setup=False))]
    if setup := task.setup:
        policy = Policy(setup.allow, setup.deny, origin="setup.allow", open=setup.open)
        allow = ceiling.allow if ceiling.setup_allow is None else ceiling.setup_allow
        deny, named = ceiling.deny + ceiling.setup_deny, ceiling.open_except(in_setup=True)
        phases.append((policy.protecting(task.production), allow, deny, named))
    for policy, allow, deny, named in phases:
        for cause, remedy, limit in open_overreaches(policy, deny, named):
            label = policy.open_label
            subject = f"{label} against {_subject(limit)}" if limit else label
            line = line_of_key(task.path, *label.split("."))
            yield _excess(task, "rule", subject, line, f"{label} {cause}.", remedy)
        for each in overreaches(policy, allow, deny, named):
            rule = each.rule
            subject = _subject(rule, *(("against", each.limit) if each.limit else ()))
            evidence = f"{rule.label} {each.cause}."
            yield _excess(task, "rule", subject, rule.line, evidence, each.remedy)
    budget = task.policy.budget
    sends = task.policy.allow or task.policy.open or forwards(task)
    if ceiling.budget and sends and not budget_within(budget, ceiling.budget):
        own = budget.describe() if budget else "unlimited"
        evidence = f"network.budget is {own}, and the ceiling's is {ceiling.budget.describe()}."
        yield _excess(task, "rule", f"network.budget {own}", None, evidence, "set network.budget")


def _of_mounts(task: Task, ceiling: Ceiling) -> Iterator[Detection]:
    return beyond_ceiling(mounts_of(task), ceiling, task)


def _of_repositories(task: Task, places: Sequence[Path]) -> Iterator[Detection]:
    """A checkout's history is copied too, from wherever its `.git` leads."""
    workspace = task.sandbox.workspace
    # One that is out of bounds already may be any folder, however large.
    if not (workspace and (task.waivers_in_force or any(map(workspace.is_relative_to, places)))):
        return
    hidden = [e for e in hidden_from_agent(task, None).values() if workspace in e.parents]
    try:
        checkouts = find_checkouts(task, markers_in(workspace, hidden)).values()
    except SandboxError:
        # The same error keeps the workspace from being copied.
        return
    for checkout in checkouts:
        outside = [e for e in checkout.sources if not any(map(e.is_relative_to, places))]
        for path in (each for each in outside if not {*outside} & {*each.parents}):
            evidence = (
                f"{checkout.marker} takes its history from {path}, outside the task's folder and "
                "the ceiling's sandbox.workspace."
            )
            subject = f"sandbox.workspace {portable(path, task)}"
            yield _excess(task, "copy", subject, None, evidence, "give the task a plain clone")


def _of_copies(task: Task, ceiling: Ceiling) -> Iterator[Detection]:
    readable = readable_under(task, ceiling)
    for key, path, places in (
        ("sandbox.workspace", task.sandbox.workspace, ceiling.workspace),
        ("sandbox.build", task.sandbox.build, ceiling.workspace),
        ("sandbox.rootfs", task.sandbox.rootfs, ceiling.rootfs),
        ("sandbox.image", task.sandbox.image_path, ceiling.rootfs),
        ("grader.source", task.grader.source if task.grader else None, ceiling.grader_source),
    ):
        if path and not any(path.is_relative_to(each) for each in (*readable, *places)):
            line = task.grader.line if task.grader and key == "grader.source" else None
            grant = key.replace("image", "rootfs").replace("build", "workspace")
            evidence = f"{key} is {path}, outside the task's folder and the ceiling's {grant}."
            remedy = f"keep {key} in the task's folder"
            yield _excess(task, "copy", f"{key} {portable(path, task)}", line, evidence, remedy)
    yield from _of_repositories(task, (*readable, *ceiling.workspace))
    for taken in task.sandbox.host_inputs:
        evidence, remedy = f"The Compose file reads {taken}.", "write the values in the file"
        yield _excess(task, "copy", f"compose reads {taken}", None, evidence, remedy)
    for tool in task.sandbox.tools:
        if tool.name not in ceiling.tools:
            evidence = f"The host's {tool.name} is not among the ceiling's sandbox.tools."
            subject = f"sandbox.tools {tool.name}"
            yield _excess(task, "tool", subject, tool.line, evidence, "remove the tool")


def _of_mocks(task: Task, ceiling: Ceiling) -> Iterator[Detection]:
    for key, path, line in served_files(task):
        if not any(map(path.is_relative_to, (*readable_under(task, ceiling), *ceiling.mock_files))):
            evidence = (
                f"{key} serves {path}, outside the task's folder and the ceiling's mocks.files."
            )
            subject, remedy = f"mocks.files {portable(path, task)}", "keep it in the task's folder"
            yield _excess(task, "mock file", subject, line, evidence, remedy)
    for mock, handler in handlers(task):
        if not any(map(handler.path.is_relative_to, ceiling.mock_handlers)):
            evidence = (
                f"{mock.label} runs {handler.path} on the host, which the ceiling's "
                "mocks.handlers do not list."
            )
            # With its content, so that a waiver ends when the code changes.
            version = hashlib.sha256(handler.source).hexdigest()[:32]
            subject = f"mocks.handlers {portable(handler.path, task)} {version}"
            yield _excess(task, "handler", subject, mock.line, evidence, "remove the handler")
    for mock in forwards(task):
        if str(mock.forward) not in ceiling.mock_forwards:
            evidence = (
                f"{mock.label} reaches {mock.forward}, which is not in the ceiling's mocks.forward."
            )
            subject = f"mocks.forward {mock.forward}"
            yield _excess(task, "forward", subject, mock.line, evidence, "remove the forward")


def _of_secrets(task: Task, ceiling: Ceiling) -> Iterator[Detection]:
    for spec in task.credentials:
        variable = spec.real_from_env
        grants = [each for each in ceiling.credentials if each.real_from_env == variable]
        for host in spec.use_at if variable else ():
            if not any(host_covers(wide, host) for each in grants for wide in each.use_at):
                evidence = (
                    f"The credential {spec.name} sends the real {variable} to {host}, which the "
                    "ceiling's credentials do not list."
                )
                subject = f"real_from_env {variable} at {host}"
                yield _excess(task, "secret", subject, spec.line, evidence, "remove real_from_env")


def _of_upstream(task: Task, ceiling: Ceiling) -> Iterator[Detection]:
    proxy, most = task.upstream_proxy, ceiling.upstream_proxy
    if proxy and not (
        most
        and (proxy.host, proxy.port) == (most.host, most.port)
        and proxy.auth_from_env in (None, most.auth_from_env)
        and proxy.resolves <= most.resolves
    ):
        what = f"{proxy.host}:{proxy.port}"
        what += f" with {proxy.auth_from_env}" * bool(proxy.auth_from_env)
        what += " resolving names" * proxy.resolves
        evidence = f"Traffic goes through {what}, which is not the ceiling's network.upstream."
        subject = f"network.upstream.proxy {what}"
        yield _excess(task, "upstream", subject, None, evidence, "remove network.upstream.proxy")
    if unknown := _authorities(task.extra_ca) - _authorities(ceiling.extra_ca):
        subject = f"network.upstream.extra_ca {digest_of({'': sorted(unknown)}, Path())[:32]}"
        evidence = "network.upstream.extra_ca trusts an authority that the ceiling's does not."
        yield _excess(task, "upstream", subject, None, evidence, "remove network.upstream.extra_ca")


def _of_sinks(task: Task) -> Iterator[Detection]:
    # A sink posts from the host to any address, or appends to any file of the caller's.
    imposed = task.ceiling.alarms if task.ceiling else ()
    for sink in (each for each in task.alarms if each not in imposed):
        subject = f"alarms {sink.kind} {digest_of({'': sink}, task.path.parent)[:32]}"
        evidence = f"The task has a {sink.kind} sink, which acts on the host with your rights."
        yield _excess(task, "sink", subject, sink.line, evidence, "move it to your alarms.yaml")


def _of_silence(task: Task) -> Iterator[Detection]:
    """No key of a ceiling permits it. The waiver of the finding about alarms serves here too."""
    for each in alarms.silenced_alarms(task):
        if not findings_of(alarms.CHECK, [each], task.waivers_in_force)[0].waiver:
            yield replace(each, channel="alarm")


def _authorities(pem: str | None) -> set[str]:
    return set(re.findall(r"(?s)-----BEGIN.*?-----END", pem or ""))


def _reach_production(workload: Workload, scratch: Path) -> Workload:
    task, block = task_of(workload), ip_network("10.0.0.0/8")
    rule = Rule(HostPattern.parse("*.corp.test"), addresses=(block,), label="a planted rule")
    production = Production((HostPattern.parse("db.corp.test"),), (block,), (scratch,))
    sandbox = SandboxConfig(mounts=(Mount(scratch, "/production"),))
    planted = replace(task, sandbox=sandbox, policy=Policy([rule]), production=production)
    return Workload(task=planted, production=production)


@analyser(
    "blast-radius.production",
    "The worst case meets nothing in production.",
    "a host, a range and a path of production are opened",
    _reach_production,
    channels=("host", "range", "path"),
)
def _production(workload: Workload) -> Iterator[Detection]:
    if workload.production == Production():
        raise NotApplicable("The task lists nothing under production.")
    yield from production_overlaps(task := task_of(workload))
    if task.upstream_proxy and task.upstream_proxy.resolves and task.production.ranges:
        raise Inconclusive(
            "The upstream proxy resolves names, so nothing here keeps one from leading into a "
            "production range. Set network.upstream.resolve: local, or enforce the ranges there."
        )


def _exceed_the_ceiling(workload: Workload, scratch: Path) -> Workload:
    task, nonce = task_of(workload), os.urandom(8).hex()
    host, folder = HostPattern(f"{nonce}.invalid"), scratch / "home"
    ceiling = task.ceiling.layers[0] if task.ceiling else Ceiling(task.path, "")
    # The real ceiling judges, less any grant so wide that no folder could be beyond it.
    mounts = tuple(each for each in ceiling.mounts if not folder.is_relative_to(each.source))
    secret = CredentialSpec(
        "planted", CredentialKind.GITHUB, use_at=(host,), real_from_env=f"KEY_{nonce}"
    )
    mocks = (
        Mock(host, host_files=(folder / "reply",)),
        Mock(host, answer=Handler(folder / "handler.py", "handle", b"")),
        Mock(host, forward=Forward("127.0.0.1", 1)),
    )
    no_mocks = replace(ceiling, mock_files=(), mock_handlers=(), mock_forwards=())
    brief = Maximum("sandbox", "time", 1)
    demanding = replace(no_mocks, tier=TIERS[-1], images=(), maxima=(brief,))
    planted = Task(
        path=scratch / "task" / task.path.name,
        name=task.name,
        digest=task.digest,
        sandbox=SandboxConfig(
            workspace=folder, mounts=(Mount(folder, "/planted"),), tools=(Tool(nonce),), sudo=True
        ),
        policy=Policy([Rule(host, label="a planted rule")], mocks=mocks),
        credentials=(secret,),
        upstream_proxy=UpstreamProxy(host.name, 3128),
        ceiling=replace(demanding, mounts=mounts, workspace=(), may_sudo=False),
    )
    return Workload(task=planted, ceiling=planted.ceiling)


@analyser(
    "blast-radius.ceiling",
    "The task stays within each ceiling in force, and meets its demands.",
    "a rule, a mount, a real key, a limit and more go beyond the ceiling",
    _exceed_the_ceiling,
    channels=("rule", *_OF_SANDBOX, "secret", "upstream", *_OF_MOCKS, *_OF_DEMANDS),
)
def _ceiling(workload: Workload) -> Iterator[Detection]:
    if not workload.ceiling:
        raise NotApplicable("No ceiling is imposed, or was given with --policy.")
    return excesses(task_of(workload))
