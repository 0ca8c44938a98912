"""Only root has several users and a private engine, so for anyone else those tests are not defined.

Inspect is slow to import, so each test imports it, and whatever needs it, for itself.
"""

import pytest

from tests.lab.boxes import AS_ROOT
from tests.sandboxes.docker.conftest import docker_host, member  # noqa: F401

collect_ignore = [] if AS_ROOT else ["test_self_check.py", "test_images.py", "test_services.py"]


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """Runs an eval in this process, whose samples are coroutine functions. Returns its log."""
    import inspect_ai
    from inspect_ai.dataset import Sample
    from inspect_ai.solver import solver

    from tightbox.inspect import containment

    monkeypatch.chdir(tmp_path)
    # The pre-flight of one property is quicker. The example's test has all five.
    monkeypatch.setenv("TIGHTBOX_REQUIRE", "state")

    def run(sandbox, acts, samples=None, cleanup=None, **options):
        @solver
        def acting():
            async def solve(state, generate):
                await acts[state.sample_id]()
                return state

            return solve

        task = inspect_ai.Task(
            [Sample("Go.", id=name, **(samples or {}).get(name, {})) for name in acts],
            solver=acting(),
            scorer=containment(),
            sandbox=sandbox,
            cleanup=cleanup,
        )
        (log,) = inspect_ai.eval(
            task,
            model="mockllm/model",
            display="none",
            log_dir=str(tmp_path / "logs"),
            max_samples=len(acts),
            fail_on_error=False,
            **options,
        )
        return log

    return run
