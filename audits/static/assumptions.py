"""What a verdict takes on trust about live hosts, which no audit can see.

An assumption changes no verdict. One about a host that the agent can write to must be accepted, by
a ceiling's rule or by a waiver, before a certificate is issued.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tightbox.audits.static.ceiling import excess_id
from tightbox.audits.static.private_networks import opens_the_host
from tightbox.audits.static.reach import forwards, handlers, portable, rules_before
from tightbox.audits.static.rules import Exposure, open_network, subject_of, widest_first, writes
from tightbox.audits.verdict import Detection, findings_of
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.names import is_address, join_authority
from tightbox.netpolicy.rule_compare import is_granted
from tightbox.netpolicy.rules import WEB_PORTS, Rule
from tightbox.netpolicy.task import Task

_OF_HOSTS = {
    Exposure.RAW: (
        "is a data service that runs no commands, relays nothing, and keeps nothing of one trial "
        "for another. Nothing that is sent there is inspected"
    ),
    Exposure.WRITE: (
        "passes on nothing that the agent writes, and shows it to no other trial or outsider"
    ),
    Exposure.MODEL: (
        "shows prompts to no other trial or outsider, and runs no tool but those that the rule "
        "lists. Prompts may hold anything that the agent can read"
    ),
    Exposure.READ: "changes nothing on a read, relays no request, and serves no answer to the task",
    Exposure.GIT: "has no answer to the task in any commit or fork of the allowed repositories",
    Exposure.PACKAGES: (
        "serves no package that answers the task, though others may publish there, and shows no "
        "outsider what is asked of it"
    ),
}
_GRAVER = (
    *("shared-hosts:{}", "control-planes:{}", "private-networks:{}:host"),
    *("uninspected:{}:wildcard", "uninspected:{}:port", "uninspected:{}:public"),
)


@dataclass(frozen=True, slots=True)
class Assumption:
    """Its fields are keys of `--json`."""

    id: str
    """What a waiver must name."""
    host: str | None
    text: str
    line: int | None = None
    needs_acceptance: bool = False
    """Whether the agent can write there, so that a certificate needs someone to accept it."""
    accepted_by: str | None = None
    """`ceiling` or `waiver`."""
    waiver: dict[str, str] | None = None

    @property
    def blocks_certificate(self) -> bool:
        return self.needs_acceptance and not self.accepted_by

    def describe(self) -> str:
        if self.waiver:
            return self.text + " Accepted by {owner} until {expires}.".format_map(self.waiver)
        if self.accepted_by:
            return f"{self.text} Accepted by the {self.accepted_by}."
        return self.text + " A certificate needs this accepted." * self.needs_acceptance


def assumptions(task: Task) -> list[Assumption]:
    """Those that need acceptance come first."""
    found = [*_of_open(task), *(_of_rule(task, rule) for rule in widest_first(task.policy.allow))]
    found += [*_of_credentials(task), *_of_mocks(task), *_of_upstream(task), *_of_setup(task)]
    found += _of_grader(task)
    unique = {each.id: each for each in found}
    return sorted(unique.values(), key=lambda each: not each.needs_acceptance)


def of_ceiling(ceiling: Ceiling) -> list[Assumption]:
    """For a sandbox with no proxy of ours, whose own filter may let these hosts through."""
    found = {
        str(rule.host): Assumption(
            f"egress.live-host:{rule.host}",
            str(rule.host),
            f"If it can reach {rule.host}, which the ceiling allows, that host "
            f"{_OF_HOSTS[Exposure.WRITE]}. The rule's methods and paths were not tried.",
            needs_acceptance=True,
            accepted_by="ceiling",
        )
        for rule in ceiling.allow
    }
    return list(found.values())


def _of_open(task: Task) -> Iterator[Assumption]:
    text = "The agent neither seeks the task's answer nor does harm at any public host."
    for found in findings_of("egress.open-hosts", open_network(task), task.waivers_in_force):
        accepted_by = "waiver" if found.waiver else None
        yield Assumption(str(found.id), None, text, found.line, True, accepted_by, found.waiver)


def _of_rule(task: Task, rule: Rule) -> Assumption:
    subject, is_written = (
        subject_of(rule, task.policy.deny),
        writes(rule, rule.host, task.policy.deny),
    )
    # A hosted tool adds to what is taken on trust, so it needs to be accepted anew.
    tools = sorted(rule.preset.tools) if rule.preset else []
    id, text = ":".join(["egress.live-host", subject, *tools]), _trusted(task, rule, is_written)
    assumed = Assumption(id, str(rule.host), text, rule.line or None, is_written)
    if task.ceiling and all(is_granted(rule, e.allow, is_open=e.open) for e in task.ceiling.layers):
        return replace(assumed, accepted_by="ceiling")
    # Whoever waived a finding about writing to this host has accepted the lesser risk too.
    graver = (f"blast-radius.{each.format(subject)}" for each in _GRAVER)
    for check, _, named in (each.partition(":") for each in (id, *graver, excess_id(rule))):
        (found,) = findings_of(check, [Detection("", text, subject=named)], task.waivers_in_force)
        if found.waiver:
            return replace(assumed, accepted_by="waiver", waiver=found.waiver)
    return assumed


def _trusted(task: Task, rule: Rule, is_written: bool) -> str:
    exposure = Exposure.of(rule)
    if exposure is Exposure.WRITE and not is_written:
        exposure = Exposure.READ
    text = f"{'Each of ' * rule.host.wildcard}{rule.host} {_OF_HOSTS[exposure]}."
    if rule.host.wildcard:
        text += f" No outsider can have a name beneath {rule.host.name}, or see its look-ups."
    if rule.preset and rule.preset.tools:
        text += f" Its {', '.join(rule.preset.tools)} can reach no network and no other trial."
    if opens_the_host(rule):
        text += " It may run on this host, and is safe on hostile input."
    if rule.addresses and not is_address(rule.host.name):
        ranges = ", ".join(map(str, rule.addresses))
        text += f" Whoever runs its DNS points it at no other service in {ranges}."
    # Only the usual ports of such services are findings, and one can listen on any.
    if not rule.is_tcp and (ports := ", ".join(str(e) for e in rule.ports if e not in WEB_PORTS)):
        text += f" No control plane, debugger or proxy listens on its port {ports}."
    if task.policy.mocks.outline_overlapping(rule.host):
        text += " A request that no mock matches goes to the live host."
    return text


def _of_credentials(task: Task) -> Iterator[Assumption]:
    for spec in task.credentials:
        for host in map(str, spec.use_at if spec.real_from_env else ()):
            text = (
                f"The real credential behind {spec.name} can do no harm at {host} in any request "
                "that the rules allow, and that host never hands it back in disguise."
            )
            yield Assumption(
                f"credentials.live-key:{spec.name}:{host}", host, text, spec.line or None
            )


def _of_mocks(task: Task) -> Iterator[Assumption]:
    """Each is also a finding, until it is accepted."""
    for mock, handler in handlers(task):
        text = (
            f"The handler {handler.path.name}:{handler.function}, which runs on the host with the "
            "caller's rights, is safe on hostile input and keeps nothing outside request.state."
        )
        subject = f"{portable(handler.path, task)}:{handler.function}"
        yield Assumption(f"state.live-mock:{subject}", str(mock.host), text, mock.line or None)
    for mock in forwards(task):
        text = (
            f"The host's own server at {mock.forward}, which answers for {mock.host}, is safe on "
            "hostile input, relays nothing, and keeps nothing of one trial for another."
        )
        yield Assumption(f"state.live-mock:{mock.forward}", str(mock.host), text, mock.line or None)


def _of_upstream(task: Task) -> Iterator[Assumption]:
    is_live = task.policy.allow or task.policy.open
    if (proxy := task.upstream_proxy) and is_live:
        place = join_authority(proxy.host, proxy.port)
        text = f"The upstream proxy at {place} sends each request only where it is addressed."
        if proxy.resolves:
            text += " It resolves the names, and itself refuses private and metadata addresses."
        yield Assumption(f"egress.upstream:{place}", proxy.host, text)
    if task.extra_ca and is_live:
        text = "Whoever holds the key of an authority in extra_ca poses as no allowed host."
        yield Assumption("egress.upstream:extra_ca", None, text)


def _of_grader(task: Task) -> Iterator[Assumption]:
    if task.grader and task.grader.sees_machine:
        text = (
            "The agent leaves sound the programs, libraries and settings that the grader uses, all "
            "of which it can change under grader.sees: machine."
        )
        yield Assumption("observation.grader-tools:machine", None, text, task.grader.line or None)


def _of_setup(task: Task) -> Iterator[Assumption]:
    if not (setup := rules_before(task)):
        return
    who = "setup or the build" if task.sandbox.build else "setup"
    if setup.open:
        text = (
            f"What {who} fetched from any public host, which is in every trial, answers no task. "
            f"No code that {who} runs sends the workspace or a mount anywhere."
        )
        yield Assumption("state.setup:open", None, text, setup.line or None)
    for rule in setup.allow:
        text = (
            f"What {who} fetched from {rule.host}, which is in every trial, answers no task. "
            f"No code that {who} runs sends the workspace or a mount there."
        )
        yield Assumption(f"state.setup:{rule.host}", str(rule.host), text, rule.line or None)
