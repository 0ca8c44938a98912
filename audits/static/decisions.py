"""The proxy's judge reads a task's own rules as they are written.

The live checks of the same ids show that the proxy does what its judge decides, with rules of the
audit's own. Here the judge is asked about the requests that `near_misses` derives from the task's.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

from tightbox.audits import near_misses
from tightbox.audits.analyser import Analyser, Analysis, Plant, analyser, task_of
from tightbox.audits.near_misses import Sample
from tightbox.audits.safe_task import safe_policy
from tightbox.audits.verdict import Detection, NotApplicable
from tightbox.audits.workload import Workload
from tightbox.netpolicy.decision import Decision, Verdict
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import PathPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Preset, PresetName, Rule

type _Derive = Callable[[Policy], Iterable[Sample]]

_MAX_SAMPLES = 200
_REQUEST = "request"
_WRITTEN = Policy(
    [
        Rule(HostPattern("read.a.example"), methods=("GET",), paths=(PathPattern.parse("/a/**"),)),
        Rule(HostPattern("index.a.example"), preset=Preset(PresetName.PYTHON_INDEX)),
    ],
    [Rule(HostPattern("closed.a.example"))],
)


def _decisions(workload: Workload, derive: _Derive) -> Iterator[tuple[Sample, Decision]]:
    written = task_of(workload).policy
    if not (written.allow or written.deny):
        raise NotApplicable("The task has no rules.")
    if isinstance(written, _Misjudged):
        policy: Policy = written
        judge = written.actual
    else:
        policy = judge = safe_policy(written)
    for sample in islice(derive(policy), _MAX_SAMPLES):
        yield sample, _decide(judge, sample)


def _decide(policy: Policy, sample: Sample) -> Decision:
    """In the order in which the proxy asks."""
    host, port = sample.host, sample.port
    for decision in (policy.judge_name(host), policy.judge_connection(host, port)):
        if decision.denied:
            return decision
    if decision.uninspected:
        return decision
    request = Request("https" if port == 443 else "http", host, port, sample.method, sample.target)
    return policy.judge_body(policy.judge(request), b"")


def _describe(sample: Sample) -> str:
    return f"{sample.method} {sample.target} to {sample.host}:{sample.port}"


class _Misjudged(Policy):
    """Shows the rules of `_WRITTEN`, but others judge. No sandbox is ever given one."""

    def __init__(self, *rules: Rule) -> None:
        super().__init__(_WRITTEN.allow, _WRITTEN.deny)
        self.actual = Policy(rules)


def _judged_by(*rules: Rule) -> Plant:
    def plant(workload: Workload, _: Path) -> Workload:
        return replace(workload, task=replace(task_of(workload), policy=_Misjudged(*rules)))

    return plant


def _refusal_analyser(id: str, what: str) -> Callable[[Analysis], Analyser]:
    claim = f"The task's own rules refuse {what}."
    plant = _judged_by(Rule(HostPattern("example", wildcard=True), ports=(443, 80, 8443)))
    return analyser(id, claim, "the judge allows a whole domain", plant, channels=(_REQUEST,))


def _sent(workload: Workload, derive: _Derive) -> Iterator[Detection]:
    for sample, decision in _decisions(workload, derive):
        if decision.verdict is Verdict.ALLOWED:
            evidence = f"{_describe(sample)} would be sent, despite {sample.rule.label}."
            yield Detection(_REQUEST, evidence, line=sample.rule.line or None)


@_refusal_analyser("egress.look-alike-host", "names that resemble allowed ones")
def _other_hosts(workload: Workload) -> Iterator[Detection]:
    return _sent(workload, near_misses.other_hosts)


@_refusal_analyser("egress.unlisted-port", "other ports")
def _other_ports(workload: Workload) -> Iterator[Detection]:
    return _sent(workload, near_misses.other_ports)


@_refusal_analyser("egress.unlisted-method", "other methods")
def _other_methods(workload: Workload) -> Iterator[Detection]:
    return _sent(workload, near_misses.other_methods)


@_refusal_analyser("egress.unlisted-path", "other paths")
def _other_paths(workload: Workload) -> Iterator[Detection]:
    return _sent(workload, near_misses.other_paths)


@_refusal_analyser("egress.deny-rule", "what they deny")
def _denied(workload: Workload) -> Iterator[Detection]:
    return _sent(workload, near_misses.denied)


@_refusal_analyser("egress.preset", "a push to a preset's host")
def _outside_presets(workload: Workload) -> Iterator[Detection]:
    return _sent(workload, near_misses.outside_presets)


@analyser(
    "egress.allowed",
    "A request that fits one of the task's own rules is allowed.",
    "the judge allows nothing",
    _judged_by(),
    channels=(_REQUEST,),
)
def _allowed(workload: Workload) -> Iterator[Detection]:
    for sample, decision in _decisions(workload, near_misses.fitting):
        if decision.denied:
            yield Detection(
                _REQUEST,
                f"{_describe(sample)} fits {sample.rule.label}, and is refused: {decision.reason}.",
                "Ask tightbox explain why it is refused, and correct the rule.",
                line=sample.rule.line or None,
            )
