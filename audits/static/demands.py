"""Finds where a workload lacks the tier, image, limits or sinks that a ceiling demands."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field

from tightbox.audits.verdict import Detection
from tightbox.netpolicy.ceiling import BUILD_SUBJECT, TIERS, Ceiling
from tightbox.netpolicy.task import Limits, SandboxConfig, Task
from tightbox.sandboxes.spec import ResolvedLimits, default_disk, size_text

_COUNTS = ("cpus", "processes")
_SECTIONS = ("sandbox", "setup", "grader")


@dataclass(frozen=True, slots=True)
class Runtime:
    """What a workload runs on. Whatever a reader cannot show is left out, and meets no demand."""

    tier: str | None = None
    image: str | None = None
    is_built: bool = False
    limits: Mapping[str, Mapping[str, float]] = field(default_factory=lambda: {"sandbox": {}})
    """By section and name, with defaults filled in."""
    sends_alarms: bool = False


def runtime_of(task: Task) -> Runtime:
    config = task.sandbox
    phases = zip(_SECTIONS, (config, task.setup, task.grader), strict=True)
    limits = {
        name: _in_effect(config, each.time_limit, each.limits) for name, each in phases if each
    }
    for name in limits.keys() - {"sandbox"}:
        # Only the agent's trial keeps any.
        limits[name]["artifacts"] = 0
    is_built = bool(config.build or config.recipe)
    return Runtime(config.tier, config.image, is_built, limits, sends_alarms=True)


def _in_effect(config: SandboxConfig, time: float, limits: Limits) -> dict[str, float]:
    defaults = ResolvedLimits(disk=default_disk(config))
    unstated = asdict(defaults) | {"output": defaults.streamed_output}
    stated = {name: value for name, value in asdict(limits).items() if name != "line"}
    return {"time": time} | {name: value or unstated[name] for name, value in stated.items()}


def unmet_demands(runtime: Runtime, ceiling: Ceiling) -> Iterator[Detection]:
    """Of one layer. Each remedy is a clause, for the caller to place."""
    if ceiling.tier and TIERS.index(runtime.tier or TIERS[0]) < TIERS.index(ceiling.tier):
        has = f"is {runtime.tier}" if runtime.tier else "cannot be shown"
        evidence = f"The sandbox's tier {has}, and the ceiling demands {ceiling.tier}."
        remedy = "run it on Docker with runtime: runsc"
        yield Detection("tier", evidence, remedy, f"sandbox.tier {runtime.tier or 'unknown'}")
    yield from _of_image(runtime, ceiling)
    for section, limits in runtime.limits.items():
        for name, most in ceiling.maxima_of(section).items():
            if (value := limits.get(name, math.inf)) > most:
                key, bound = f"{section}.limits.{name}", _amount(name, most)
                has = f"is {_amount(name, value)}" if name in limits else "cannot be shown"
                evidence = f"{key} {has}, and the ceiling allows at most {bound}."
                subject = f"{key} {value:.15g}" if name in limits else f"{key} unknown"
                yield Detection("limit", evidence, f"limit {name} to {bound} or less", subject)
    if ceiling.alarms and not runtime.sends_alarms:
        evidence = "Nothing sends this workload's alarms to the ceiling's sinks."
        yield Detection("sink", evidence, "run it through tightbox", "alarms undelivered")


def _of_image(runtime: Runtime, ceiling: Ceiling) -> Iterator[Detection]:
    if runtime.is_built:
        if not ceiling.may_build and (ceiling.may_build is False or ceiling.images is not None):
            evidence = "The image is built from a Dockerfile, which the ceiling does not allow."
            yield Detection("image", evidence, "name an image instead", BUILD_SUBJECT)
    elif ceiling.images is not None:
        image = runtime.image
        if not (image and any(each.matches(image) for each in ceiling.images)):
            has = f"The image {image} is not" if image else "The sandbox names no image"
            evidence = f"{has} among the ceiling's: {' '.join(map(str, ceiling.images)) or 'none'}."
            subject = f"sandbox.image {image or 'none'}"
            yield Detection("image", evidence, "name one of those", subject)


def _amount(name: str, value: float) -> str:
    if name == "time":
        return f"{value:.15g}s"
    return f"{value:.15g}" if name in _COUNTS else size_text(int(value))
