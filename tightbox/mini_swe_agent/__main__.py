"""`python -m tightbox.mini_swe_agent` is `mini-extra swebench`, with each instance in a trial.

That runner gives an instance's image only to its own environment classes, and closes none. So two
of its functions are replaced.
"""

import threading
from pathlib import Path
from typing import Any

from minisweagent.run.benchmarks import swebench

from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.folders import new_trial_id
from tightbox.mini_swe_agent import TightboxEnvironment
from tightbox.sandboxes.errors import SandboxError

_CLASS = f"{__package__}.{TightboxEnvironment.__name__}"

_process_instance, _get_environment = swebench.process_instance, swebench.get_sb_environment
_worker = threading.local()


def get_sb_environment(config: dict[str, Any], instance: dict[str, Any]) -> Any:
    _worker.environment = _get_environment(config, instance)
    return _worker.environment


def process_instance(
    instance: dict[str, Any], output: Path, config: dict[str, Any], progress: Any
) -> None:
    name, given = instance["instance_id"], config.get("environment", {})
    own = {
        "environment_class": _CLASS,
        "image": swebench.get_swebench_docker_image_name(instance),
        # An instance may be run again, and evidence is never replaced.
        "out": output / name / f"tightbox-{new_trial_id()}",
        "labels": given.get("labels", {}) | {"instance": name},
    }
    _worker.environment = None
    try:
        _process_instance(instance, output, config | {"environment": given | own}, progress)
    finally:
        if problem := _close(_worker.environment):
            # An empty patch would be scored as the agent's. The next run takes the instance again.
            swebench.remove_from_preds_file(output / "preds.json", name)
            swebench.logger.error(f"{name} has no prediction, as its trial failed: {problem}")


def _close(environment: TightboxEnvironment | None) -> str | None:
    """Returns what went wrong with its trial."""
    try:
        return environment.cleanup()["problem"] if environment else "it did not start"
    except (SandboxError, EvidenceError) as error:
        return str(error)


if __name__ == "__main__":
    swebench.process_instance, swebench.get_sb_environment = process_instance, get_sb_environment
    swebench.app()
