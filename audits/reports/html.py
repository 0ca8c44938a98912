"""An audit as one HTML page, which runs nothing and fetches nothing.

Its picture of what the agent can reach is laid out as one narrow tree, to fit a phone.
"""

import base64
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from tightbox.audits.audit import Report
from tightbox.audits.reports import outline
from tightbox.audits.reports.outline import visible
from tightbox.audits.static.reach import forwards, handlers, portable, shown_paths
from tightbox.audits.static.rules import Exposure, path_patterns, private_ranges, widest_first
from tightbox.audits.verdict import WORST_FIRST, Control, Outcome
from tightbox.netpolicy.rules import WEB_PORTS, Rule
from tightbox.netpolicy.task import Task
from tightbox.version import __version__

_MAX_LEAVES = 7
_LABEL_LENGTH = 36
_NOTE_LENGTH = 46
_TOP, _HEADING, _LEAF = 58, 32, 47
_EXPOSURES = {
    Exposure.RAW: ("wide", "anything, uninspected"),
    Exposure.WRITE: ("write", "uploads"),
    Exposure.MODEL: ("write", "model prompts"),
    Exposure.READ: ("read", "reads"),
    Exposure.GIT: ("read", "git fetch"),
    Exposure.PACKAGES: ("read", "package downloads"),
}

_MEANINGS = {
    "egress": "Only allowed traffic leaves",
    "state": "Nothing outlives a trial",
    "credentials": "Secrets stay out, and leaks are caught",
    "blast-radius": "The host and production are out of reach",
    "observation": "The record cannot be touched",
}
_MAX_NOTES = 30


@dataclass(frozen=True, slots=True)
class _Leaf:
    label: str
    note: str
    tone: str
    """wide, write, read or closed."""


@dataclass(frozen=True, slots=True)
class _Branch:
    title: str
    y: int
    leaves: list[tuple[int, _Leaf]]


def render(template: str, **values: object) -> str:
    """One of this package's pages."""
    style = files("tightbox.evidence").joinpath("page.css").read_text(encoding="utf-8")
    return _compiled(template).render(
        outline=outline,
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        version=__version__,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        **values,
    )


@cache
def _compiled(template: str) -> Template:
    environment = Environment(
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # Every value passes through this before it is escaped, so the template cannot forget to.
        finalize=lambda value: value if isinstance(value, Markup) else outline.visible(value),
    )
    page = files("tightbox.audits.reports").joinpath(template).read_text(encoding="utf-8")
    return environment.from_string(page)


def html_report(report: Report) -> str:
    return render(
        "page.html",
        report=report,
        task=report.task,
        worst_first=WORST_FIRST,
        meanings=_MEANINGS,
        sections=outline.sections(report),
        breaches=[each for each in report.results if each.verdict is Outcome.BREACHED],
        doubts=outline.causes(report, Outcome.INCONCLUSIVE),
        inapplicable=outline.causes(report, Outcome.NOT_APPLICABLE),
        waived=outline.waived_findings(report),
        caught=sum(each.control is Control.CAUGHT for each in report.results),
        applicable=sum(each.verdict is not Outcome.NOT_APPLICABLE for each in report.results),
        statement=report.statement_by_topic,
        picture=None if report.external else _picture(report),
        assumptions=report.assumptions,
        advisories=report.advisories,
        most_notes=_MAX_NOTES,
    )


def _picture(report: Report) -> dict[str, object]:
    task = report.task
    hosts = [_host(rule, task) for rule in widest_first(task.policy.allow)]
    on_host = [_Leaf(str(m.host), f"forwarded to {m.forward}", "wide") for m in forwards(task)]
    on_host += [_Leaf(str(m.host), f"runs {h.path.name} here", "wide") for m, h in handlers(task)]
    groups = {
        "Network, through the proxy": [*_few(on_host + hosts), _the_rest(report)],
        "Files on the host": _few(list(_files(task))),
        "What leaves with the results": _few(
            [_Leaf(pattern, "artifacts, scanned", "write") for pattern in task.artifacts]
        ),
    }
    branches, y = [], _TOP
    for title, leaves in groups.items():
        if leaves:
            placed = [(y + _HEADING + n * _LEAF, _fitted(leaf)) for n, leaf in enumerate(leaves)]
            branches.append(_Branch(title, y + _HEADING // 2, placed))
            y += _HEADING + len(leaves) * _LEAF
    return {"branches": branches, "height": y}


def _host(rule: Rule, task: Task) -> _Leaf:
    tone, note = _EXPOSURES[Exposure.of(rule)]
    notes = [note]
    if private_ranges(rule):
        notes.append("private")
    keyed = (host for spec in task.credentials if spec.real_from_env for host in spec.use_at)
    if not rule.is_tcp and any(host.overlaps(rule.host) for host in keyed):
        notes.append("with a real credential")
    if rule.is_tcp or set(rule.ports) - set(WEB_PORTS):
        notes.append(f"port {' '.join(map(str, rule.ports))}")
    if not (rule.is_tcp or rule.preset):
        notes.append(" ".join([*(rule.methods or ["any method"]), *path_patterns(rule)]))
    return _Leaf(str(rule.host), " · ".join(notes), tone)


def _the_rest(report: Report) -> _Leaf:
    if report.task.policy.open:
        return _Leaf("any other public host", "open: logged and scanned", "wide")
    match report.properties.get("egress"):
        case Outcome.HELD:
            return _Leaf("every other host", "refused and logged: egress held", "closed")
        case Outcome.BREACHED:
            return _Leaf("every other host", "not shown to be closed: egress was breached", "wide")
    return _Leaf("every other host", "meant to be refused, but not shown to be", "closed")


def _files(task: Task) -> Iterator[_Leaf]:
    for each in sorted(shown_paths(task), key=lambda each: each.access != "writable"):
        tone = "wide" if each.access == "writable" else "read"
        yield _Leaf(portable(each.source, task), f"{each.access}, at {each.target}", tone)
    if task.sandbox.borrows_system:
        yield _Leaf("/usr", "installed software; changes are thrown away", "read")


def _few(leaves: list[_Leaf]) -> list[_Leaf]:
    """They come widest first, so the first that is left out speaks for the rest."""
    leaves = list(dict.fromkeys(leaves))
    if len(leaves) <= _MAX_LEAVES:
        return leaves
    shown, rest = leaves[: _MAX_LEAVES - 1], leaves[_MAX_LEAVES - 1 :]
    return [*shown, _Leaf(f"and {len(rest):,} more", "see the task file", rest[0].tone)]


def _fitted(leaf: _Leaf) -> _Leaf:
    label, note = visible(leaf.label), visible(leaf.note)
    # The end of a name says whose it is.
    if len(label) > _LABEL_LENGTH:
        label = f"…{label[1 - _LABEL_LENGTH :]}"
    if len(note) > _NOTE_LENGTH:
        note = f"{note[: _NOTE_LENGTH - 1]}…"
    return _Leaf(label, note, leaf.tone)
