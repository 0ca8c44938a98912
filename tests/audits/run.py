"""Runs one check of a task by its id, as an audit would."""

import asyncio

from tightbox.audits.analyser import run_analyser
from tightbox.audits.analysis import ANALYSERS
from tightbox.audits.check import run_check
from tightbox.audits.checks import CHECKS
from tightbox.audits.readers.task import open_task
from tightbox.audits.verdict import combined


def run_by_id(name, task, lab):
    """The live check of that id, its analyser, or the two combined."""
    results = [asyncio.run(run_check(each, task, lab)) for each in CHECKS if each.id == name]
    for analyser in (each for each in ANALYSERS if each.id == name):
        with open_task(task) as workload:
            results.append(run_analyser(analyser, workload, lab.scratch))
    (result,) = combined(results)
    return result
