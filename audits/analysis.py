"""Every analyser, and how a workload is put to them all.

To add one, write it in a module of `static/`, as `analyser.py` describes. List a new module below,
and run `make docs`. `tests/audits/test_verdicts.py` then shows that it finds its planted fault.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from tightbox.audits.analyser import Analyser, run_analyser
from tightbox.audits.searchable import searchable
from tightbox.audits.static import (
    alarms,
    callers_secrets,
    canaries,
    ceiling,
    credential_rules,
    decisions,
    drift,
    git,
    grader,
    grants,
    host_execution,
    mock_servers,
    model_apis,
    mounts,
    other_trials,
    private_networks,
    rules,
    secrets,
)
from tightbox.audits.static.mount_bounds import WITHOUT_A_TASK
from tightbox.audits.verdict import Control, Outcome, Result
from tightbox.audits.workload import Workload

_OF_RULES = (rules, private_networks, model_apis, credential_rules, mock_servers, alarms)
_MODULES = (
    *_OF_RULES,
    decisions,
    drift,
    secrets,
    canaries,
    callers_secrets,
    mounts,
    host_execution,
    grants,
    ceiling,
    git,
    grader,
    other_trials,
)


def _declared_in(modules: Iterable[ModuleType]) -> tuple[Analyser, ...]:
    values = (value for module in modules for value in vars(module).values())
    return tuple(value for value in values if isinstance(value, Analyser))


ANALYSERS = _declared_in(_MODULES)
RULE_ANALYSERS = _declared_in(_OF_RULES)
"""Those that judge a task's rules, and read no file."""

PLANTED_ONCE = frozenset(each.id for each in ANALYSERS if each.is_planted_once)

# Under a ceiling these count whatever properties are required, or a flag could lift it.
_CEILING_CHECKS = ("blast-radius.ceiling", "blast-radius.production")


def analyse(
    workload: Workload, properties: Collection[str], scratch: Path, held: Collection[str] = ()
) -> list[Result]:
    """A result for each analyser of these properties, and for what the reader could not judge.

    Those in `held` lately did so, and their controls are not run again.
    """
    workload = searchable(workload)
    chosen = (
        each if workload.task else WITHOUT_A_TASK.get(each.id, each)
        for each in ANALYSERS
        if each.property in properties or (workload.ceiling and each.id in _CEILING_CHECKS)
        if each.needs is None or each.needs in workload.listed
    )
    results = [
        run_analyser(each, _seen_by(each, workload), scratch, has_held=each.id in held)
        for each in chosen
    ]
    for name in properties:
        if detail := workload.doubt_about(name):
            results.append(Result(f"{name}.unknown", Outcome.INCONCLUSIVE, Control.NOT_RUN, detail))
    return results


def _seen_by(analyser: Analyser, workload: Workload) -> Workload:
    # Outside a task, `credentials.callers-secrets` reports the secrets in texts, by the same
    # search. Waivers name them under that id, and one fault should need one waiver.
    if analyser.id == "credentials.foreign-secrets" and not workload.task:
        return replace(workload, texts=())
    return workload
