"""Makes one audit of a Compose task from an audit of each of its services."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tightbox.audits.verdict import WORST_FIRST, Outcome, Result
from tightbox.netpolicy.task import Task, parts_of


def merged_results(by_service: Mapping[str, Sequence[Result]]) -> list[Result]:
    """Each check has the worst of its verdicts. A lab that failed reports under ids of its own."""
    by_check: dict[str, dict[str, Result]] = {}
    for service, results in by_service.items():
        for result in results:
            by_check.setdefault(result.id, {})[service] = result
    return list(map(_worst, by_check.values()))


def across_services(task: Task, say: Callable[[Task], Sequence[str]]) -> list[str]:
    """What is said of the task's own sandbox, and then where another service's differs."""
    (_, primary), *others = parts_of(task).items()
    own = list(say(primary))
    return own + [
        f"Of the service {name}: {sentence}"
        for name, part in others
        for sentence in say(part)
        if sentence not in own
    ]


def _worst(results: Mapping[str, Result]) -> Result:
    worst = min(results.values(), key=lambda each: WORST_FIRST.index(each.verdict))
    if worst.verdict in (Outcome.HELD, Outcome.NOT_APPLICABLE):
        return worst
    alike = {name: each for name, each in results.items() if each.verdict is worst.verdict}
    return replace(
        worst,
        detail=" ".join(f"In the service {name}: {each.detail}" for name, each in alike.items()),
        remedy=" ".join(dict.fromkeys(each.remedy or "" for each in alike.values())) or None,
        evidence=tuple(text for each in results.values() for text in each.evidence),
        findings=tuple(found for each in results.values() for found in each.findings),
    )
