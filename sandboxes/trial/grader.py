"""A grader runs in a second sandbox, with no network.

It has the agent's user and variables, and a throw-away view of the agent's workspace and writable
mounts. The rest is the clean baseline or, if it sees the machine, a view of the agent's files too.
"""

import asyncio
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import GRADER_NAME, LOG_NAME, MOCK_STATE_NAME
from tightbox.evidence.log import GRADER_MARK
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.scanner.search import Finding
from tightbox.netpolicy.severity import Severity
from tightbox.netpolicy.task import Grader
from tightbox.sandboxes.baseline.trust_stores import LOUD_JAVA_VARIABLE
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.layers.layer import FOLDER, LINK, parent_of, with_parents
from tightbox.sandboxes.layers.overlay import is_out_of_reach
from tightbox.sandboxes.native.grader_links import GRADER_FILES, GraderSpec
from tightbox.sandboxes.spec import Bind, SandboxSpec, shared_storage, size_text
from tightbox.sandboxes.trial.export import credentials_in_edits
from tightbox.sandboxes.trial.job import KEPT_TAIL, ExecResult, Job, command_for
from tightbox.sandboxes.trial.lifecycle import BaseTrial, State
from tightbox.system.layout import GRADER_FOLDER, TRIAL_FOLDER
from tightbox.system.paths import is_within

_LOG_INSIDE = f"{TRIAL_FOLDER}/{LOG_NAME}"
_MOCK_STATE_INSIDE = f"{TRIAL_FOLDER}/{MOCK_STATE_NAME}"

_KEPT_OUTPUT = 8192
_MAX_DETAILS = 8192
_AT_LIMIT = "the grader hit its limit on {}. See grader.limits"
_SHOWN_PLACES = 3
# No program needs these again.
_CACHES = re.compile(r"/(\.cache|__pycache__|_cacache|_logs|hsperfdata_\w+|var/log)/|_history$")
_LONGEST_NAME = "n" * 255


class Changes(NamedTuple):
    """The agent's."""

    listed: Sequence[Mapping[str, Any]]
    is_whole: bool


@dataclass(frozen=True, slots=True)
class Grade:
    """What a task's grader found."""

    score: float | None = None
    """None if there is a `problem`. That is never the same as 0."""
    problem: str | None = None
    exit_code: int | None = None
    output: str = ""
    stderr: str = ""
    details: dict[str, Any] | None = None
    """The JSON object that held the score."""
    seconds: float = 0
    alarms: int = 0
    trial: str | None = None
    cut_links: list[dict[str, str]] = field(default_factory=list)
    """The agent's links that the grader could not follow: `path`, `destination` and `reason`."""
    notes: list[str] = field(default_factory=list)
    """What held the grader back and not the agent, and so may explain a low score."""


async def grade(agent: BaseTrial, grader: Grader, source: Path | None, changes: Changes) -> Grade:
    """The agent's processes have ended. `source` is a copy of the grader's files."""
    trial = _GraderTrial(agent, grader, source, changes)
    try:
        async with trial:
            found = await trial.run()
    except (SandboxError, EvidenceError) as error:
        found = Grade(problem=trial.telemetry.redactor.text(f"the grader could not run: {error}"))
    if trial.state is not State.SEALED:
        # A log with no seal is named, or the agent's trial would verify without it.
        return replace(found, trial=trial.id) if (trial.folder / LOG_NAME).exists() else found
    if found.problem is None and (problem := trial.summary["problem"]):
        found = replace(
            found, score=None, problem=f"the grader's evidence is incomplete: {problem}"
        )
    alarms = sum(trial.summary["counts"]["alarms"].values())
    limits = trial.summary["limits_hit"] if found.problem is None else ()
    notes = [*trial.notes, *map(_AT_LIMIT.format, limits), *_refusals(trial.summary)]
    if (found.score or 0) < 1:
        notes += _left_behind(agent, () if grader.sees_machine else changes.listed)
    return replace(found, trial=trial.id, alarms=alarms, cut_links=trial.cut_links, notes=notes)


def _refusals(summary: dict[str, Any]) -> Iterator[str]:
    for refused in summary["counts"]["refused"][:1]:
        yield f"the grader has no network, and was refused {refused['destination']}"


def _left_behind(agent: BaseTrial, changes: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    outside = [
        each["path"]
        for each in changes
        if each["type"] != FOLDER
        and not is_within(each["path"], agent.spec.workspace)
        and not _CACHES.search(each["path"])
    ]
    if outside:
        places = Counter("/".join(path.split("/")[:4]) for path in outside)
        redact = agent.telemetry.redactor.path
        shown = ", ".join(redact(place) for place, _ in places.most_common(_SHOWN_PLACES))
        yield (
            f"the grader lacks what the agent changed outside {agent.spec.workspace}: {shown}"
            + (", and more" if len(places) > _SHOWN_PLACES else "")
            + ". To grade those too, set grader.sees: machine"
        )
    if agent.task.sandbox.services:
        yield "sandbox.services do not run for the grader, so it must start any that it needs"


def read_score(output: str) -> tuple[float | None, dict[str, Any] | None]:
    """From the last line: a number, or a JSON object with one under `score`."""
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    lines = output.strip().split("\n")
    # An object may also be printed over several lines, from the last that opens one.
    opening = [number for number, line in enumerate(lines) if line.startswith("{")][-1:]
    for text in (*lines[-1:], *("\n".join(lines[start:]) for start in opening)):
        try:
            value = json.loads(text.strip().lower() if len(text) < 8 else text)
        except (ValueError, RecursionError):
            continue
        score = value.get("score") if isinstance(value, dict) else value
        if isinstance(score, int | float) and abs(score) < 1e300 and math.isfinite(score):
            return float(score), value if isinstance(value, dict) else None
    return None, None


class _GraderTrial(BaseTrial):
    is_grader = True

    def __init__(
        self, agent: BaseTrial, grader: Grader, source: Path | None, changes: Changes
    ) -> None:
        task = agent.task
        config = replace(
            task.sandbox,
            mounts=tuple(replace(mount, writable=False) for mount in task.sandbox.mounts),
            services=(),
            time_limit=grader.time_limit,
            limits=grader.limits,
            storage=shared_storage(task.sandbox),
        )
        own = replace(
            task,
            name=task.name + GRADER_MARK,
            sandbox=config,
            policy=Policy(origin=None),
            credentials=(),
            upstream_proxy=None,
            grader=None,
            agent=None,
        )
        super().__init__(own, agent.supervisor, agent.folder / GRADER_NAME, agent.on_alarm)
        self._agent, self._grader, self._source, self._changes = agent, grader, source, changes
        # Code that reads a key as it loads must load here too. No real value stands behind these.
        self.credentials = agent.credentials
        self.delivery.is_wanted = agent.delivery.is_wanted
        self.delivery.labels = agent.delivery.labels
        self._has_mock_state = "mock_state" in agent._facts
        self._lent: Mapping[str, int] = {}
        self.cut_links: list[dict[str, str]] = []
        self.notes: list[str] = []
        self._printed: list[Finding] = []
        # What the agent did in a snapshot is left behind too. A container's changes include it.
        entries = dict(agent.baseline.entries)
        if config.capabilities.uses_engine or not grader.sees_machine:
            entries.pop("snapshot", None)
        self.baseline = replace(agent.baseline, entries=entries)
        self.secrets |= agent.secrets
        self._watch_for(agent.watched)

    def environment(self) -> dict[str, str]:
        """It has no network, and its tests may read what Java prints."""
        loud = LOUD_JAVA_VARIABLE.items() - self.task.sandbox.env.items()
        return dict(each for each in self._agent.environment().items() if each not in loud)

    def _report_printed(self, findings: list[Finding]) -> None:
        self._printed += findings

    async def _report_what_the_agent_copied(self) -> None:
        """A failing test that dumps its variables is not the agent's leak."""
        # A scan may have left a report for the loop's next turn.
        await asyncio.sleep(0)
        found = self._printed
        if found:
            with suppress(SandboxError):
                copied = await credentials_in_edits(self._agent, anywhere=self._grader.sees_machine)
                found = [each for each in found if each.credential in copied]
        super()._report_printed(found)

    async def run(self) -> Grade:
        state = {"TIGHTBOX_MOCKS": _MOCK_STATE_INSIDE} if self._has_mock_state else {}
        command = command_for(self, self._grader.run, env={"TIGHTBOX_LOG": _LOG_INSIDE} | state)
        result = await (await Job.start(self, command, "grader", keeps_all=False)).wait()
        self._ending.exit_code = result.exit_code
        await self._report_what_the_agent_copied()
        outputs = (result.stdout_bytes, result.stderr_bytes)
        output, stderr = (self.telemetry.tail(each, _KEPT_OUTPUT) for each in outputs)
        found = Grade(None, None, result.exit_code, output, stderr, None, round(result.seconds, 3))
        if problem := _why_it_did_not_finish(result):
            return replace(found, problem=problem)
        if self._grader.score == "exit-code":
            return replace(found, score=float(result.exit_code == 0))
        is_cut = len(result.stdout_bytes) >= KEPT_TAIL
        # The end of a line that was cut could pass for a score.
        score, details = read_score(result.stdout.partition("\n")[2] if is_cut else result.stdout)
        if score is None:
            return replace(found, problem=_why_no_score(result.exit_code, is_cut=is_cut))
        if result.exit_code and details is None:
            return replace(
                found,
                problem=f"the grader exited with status {result.exit_code} after a bare number, "
                'which may be no score. Exit with 0, or print {"score": 1}',
            )
        return replace(found, score=score, details=self._if_safe(details))

    async def _prepare(self) -> None:
        self._lent = await self._agent.backend.lend_files()

    async def _after_build(self) -> None:
        """Before any of the grader's processes could change the report."""
        report = self.backend.cut_links()
        redact = self.telemetry.redactor.path
        self.cut_links = [
            {name: redact(text or "") for name, text in link.items()} for link in report["links"]
        ]
        if self.cut_links:
            worst, others = self.cut_links[0], report["count"] - 1
            detail = f"the agent's link {worst['path']} -> {worst['destination']} was cut"
            self.notes.append(detail + (f", and {others} more" if others else ""))
            self.record(
                "lifecycle",
                Severity.HIGH if worst["reason"] == GRADER_FILES else Severity.NOTICE,
                state="links-cut",
                count=report["count"],
                detail=self.notes[-1],
            )
        if cleared := report["cleared"]:
            self.notes.append(
                f"the agent's {redact(cleared[0])}{', and more,' * (len(cleared) > 1)} could have "
                "misled a copy of the grader's files, and was made plain or removed"
            )
        for target in report["read_only"]:
            self.notes.append(f"{target} could not be copied for the grader, and was read-only")

    def _if_safe(self, details: dict[str, Any] | None) -> dict[str, Any] | None:
        try:
            text = json.dumps(details, indent=2, allow_nan=False)
        except (ValueError, RecursionError):
            return None
        return details if self.telemetry.redactor.text(text, _MAX_DETAILS) == text else None

    def _make_spec(self) -> SandboxSpec:
        spec = super()._make_spec()
        shown = [Bind(str(self._agent.folder.resolve() / LOG_NAME), _LOG_INSIDE)]
        if self._has_mock_state:
            shown += [Bind(str(self._agent.folder.resolve() / MOCK_STATE_NAME), _MOCK_STATE_INSIDE)]
        shown += [Bind(str(self._source), GRADER_FOLDER)] if self._source else []
        written = tuple(each.target for each in self._agent.task.sandbox.mounts if each.writable)
        own = GraderSpec(**vars(spec), agents_mounts=written)
        (changes, is_whole), sees_machine = self._changes, self._grader.sees_machine
        if is_whole or sees_machine:
            inside = [each for each in changes if is_within(each["path"], spec.workspace)]
            seen = changes if sees_machine else inside
            links = tuple(each["path"] for each in seen if each["type"] == LINK)
            paths = with_parents(each["path"] for each in inside if self._source)
            own = replace(own, agents_links=links, agents_paths=tuple(paths))
        if sees_machine:
            unlisted = () if is_whole else _too_deep(each["path"] for each in changes)
            areas = self._agent.backend.layers.areas
            own = replace(own, sees_machine=True, agents_areas=areas, unlisted=unlisted)
        return replace(own, binds=(*spec.binds, *shown))

    def _handles(self) -> Mapping[str, int]:
        return self._lent


def _too_deep(changed: Iterable[str]) -> tuple[str, ...]:
    """The outermost paths beneath which a change may not have been listed."""
    deep = {each for each in with_parents(changed) if is_out_of_reach(f"{each}/{_LONGEST_NAME}")}
    return tuple(sorted(each for each in deep if parent_of(each) not in deep))


def _why_no_score(exit_code: int, *, is_cut: bool) -> str:
    if is_cut:
        return (
            f"the grader's output was truncated to its last {size_text(KEPT_TAIL)}, which hold no "
            f"whole score (status {exit_code}). End it with a number or a shorter JSON object"
        )
    return (
        f"the grader exited with status {exit_code} and printed no score. "
        'End its output with a number or {"score": 1}, or set grader.score: exit-code'
    )


def _why_it_did_not_finish(result: ExecResult) -> str | None:
    if result.limit and result.exit_code:
        return _AT_LIMIT.format(result.limit)
    if result.exit_code in (126, 127):
        return f"the grader's command could not be run (status {result.exit_code})"
    if result.exit_code > 128:
        return f"the grader was killed by signal {result.exit_code - 128}"
    return None
