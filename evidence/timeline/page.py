"""A batch as one page that fetches nothing, and runs only its own filters."""

import base64
import hashlib
from datetime import UTC, datetime
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from tightbox.evidence.text import visible
from tightbox.evidence.timeline.model import Batch, Trial
from tightbox.evidence.timeline.rows import Strip
from tightbox.version import __version__

_MEANINGS = {
    "intact": "The log, the summary and the artifacts match the seal.",
    "unsealed": "It is still running, it was killed, or its seal was removed.",
    "untrusted": "It was sealed with a key that is not the trusted one.",
    "incomplete": "It failed, so events may be missing.",
    "altered": "Its files do not match the seal: they were changed or damaged.",
}
_ENDINGS = {"": "no ending", "policy": "stopped by policy", "interrupt": "interrupted"}
_LANES = ("critical", "high", "commands", "network", "other")
_MAX_TYPES = 50


def timeline_page(batch: Batch) -> str:
    environment = Environment(
        loader=FunctionLoader(_resource),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # Every value passes through this before it is escaped, so a template cannot forget to.
        finalize=lambda value: value if isinstance(value, Markup) else visible(value, 4096),
    )
    environment.filters.update(
        counted=_counted, clock=_clock, span=_span, size=_size, ending=_ending, marks=_marks
    )
    environment.globals.update(meanings=_MEANINGS, lanes=_LANES)
    audit_style = files("tightbox.evidence").joinpath("page.css").read_text(encoding="utf-8")
    style, script = audit_style + _resource("timeline.css"), _resource("filters.js")
    types = {row.type for trial in batch.trials for row in trial.events.rows}
    return environment.get_template("timeline.html").render(
        batch=batch,
        single=batch.trials[0] if batch.totals["trials"] == 1 else None,
        listed={trial.number: trial for trial in batch.trials},
        lines={row.line for row in batch.trials[0].events.rows if row.line},
        types=sorted(types)[:_MAX_TYPES],
        style=Markup(style),
        style_hash=_hash(style),
        script=Markup(script),
        script_hash=_hash(script),
        version=__version__,
        written=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )


def _counted(count: int, noun: str = "") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}" if noun else f"{count:,}"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes}:{milliseconds / 1000:06.3f}"


def _span(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def _size(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count} B"


def _ending(trial: Trial) -> str:
    if trial.ended_by == "exit" and trial.exit_code is not None:
        return f"exit {trial.exit_code}"
    return _ENDINGS.get(trial.ended_by, trial.ended_by.replace("-limit", " limit"))


def _marks(strip: Strip, lane: str) -> str:
    """An SVG path in a box of 1000 by 16. A mark grows with the logarithm of its count."""
    marks = []
    for slot, count in sorted(strip.lanes[lane].items()):
        share = min((slot + 0.5) * strip.slot_seconds / (strip.seconds or 1), 1)
        marks.append(f"M{round(share * 1000)} 16v-{min(7 + count.bit_length(), 16)}")
    return "".join(marks)


def _hash(source: str) -> str:
    return base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _resource(name: str) -> str:
    return files("tightbox.evidence.timeline").joinpath(name).read_text(encoding="utf-8")
