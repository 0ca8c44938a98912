"""Every name and habit of Harbor's that the provider relies on. A new version must pass these."""

import asyncio
import inspect
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
from harbor.environments.base import BaseEnvironment, SandboxBuildFailedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH
from harbor.models.task.config import TaskOS
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.error_policy import policy_for
from harbor.models.trial.paths import EnvironmentPaths
from harbor.trial.trial import Trial
from harbor.verifier.verifier import Verifier

from tests.harbor.jobs import ENVIRONMENT
from tests.harbor.tasks import HarborTask
from tightbox.harbor import TightboxEnvironment, environment
from tightbox.harbor.compose import KEEP_ALIVE
from tightbox.harbor.errors import PermissionDeniedError, RuntimeRequestError

CALLED = {
    "environments.definition:require_agent_environment_definition": "environment_dir "
    "docker_image extra_docker_compose_paths",
    "environments.definition:should_use_prebuilt_docker_image": "environment_dir docker_image "
    "force_build",
    "utils.env:is_bool_env_value": "value",
    "utils.env:is_sensitive_env_key": "key",
    "trial.trial:scrub_file_text": "path text secrets",
    "utils.path_filter:filter_paths_by_patterns": "paths include exclude",
}
INHERITED = {
    "_merge_env": "env",
    "_mount_targets": "writable_only",
    "_output_callback": "",
    "_resolve_user": "user",
    "_resource_mode": "resource",
    "_startup_env": "",
    "_upload_environment_dir_after_start": "",
    "is_dir": "path user",
    "is_main_service": "service",
    "run_healthcheck": "healthcheck",
}
FIELDS = {
    "environments.base:ExecResult": "stdout stderr return_code",
    "models.task.config:NetworkPolicy": "network_mode allowed_hosts",
    "models.task.config:EnvironmentConfig": "docker_image workdir cpus memory_mb storage_mb",
    "models.task.config:HealthcheckConfig": "command timeout_sec start_period_sec "
    "start_interval_sec retries",
    "models.task.config:TaskConfig": "agent verifier steps",
    "models.task.config:StepConfig": "agent verifier",
    "models.task.config:AgentConfig": "user",
    "models.task.config:VerifierConfig": "user",
}


def named(place):
    module, name = place.split(":")
    return getattr(import_module(f"harbor.{module}"), name)


def parameters(function):
    return [(e.name, e.kind, e.default) for e in inspect.signature(function).parameters.values()]


def names(function):
    return " ".join(name for name, *_ in parameters(function) if name != "self")


def new_trial(tmp_path, environment="", config="", **settings):
    task = HarborTask("FROM scratch", "", "", environment, config).write(tmp_path / "task")
    settings = {"import_path": ENVIRONMENT, **settings}
    config = TrialConfig(task={"path": task}, trials_dir=tmp_path, environment=settings)
    return asyncio.run(Trial.create(config))


def test_what_is_called_takes_the_same_arguments():
    assert {place: names(named(place)) for place in CALLED} == CALLED
    assert {name: names(getattr(BaseEnvironment, name)) for name in INHERITED} == INHERITED
    for place, fields in FIELDS.items():
        assert set(fields.split()) <= set(named(place).model_fields), place
    assert named("constants:MAIN_SERVICE_NAME") == "main"
    assert named("environments.definition:COMPOSE_FILE_NAME") == "docker-compose.yaml"
    assert set(named("models.task.config:NetworkMode")) == {"public", "no-network", "allowlist"}


def test_each_override_has_its_original_and_no_other_method_hides_one():
    for name, own in vars(TightboxEnvironment).items():
        function = getattr(own, "fget", None) or getattr(own, "__func__", own)
        if not inspect.isfunction(function):
            continue
        assert hasattr(BaseEnvironment, name) == hasattr(function, "__override__"), name
        if inspect.isroutine(original := getattr(BaseEnvironment, name, None)):
            assert parameters(getattr(TightboxEnvironment, name)) == parameters(original), name
    assert not inspect.isabstract(TightboxEnvironment)


def test_what_a_trial_gives_its_environment(tmp_path):
    phases = '[agent]\nnetwork_mode = "no-network"'
    mount = {"type": "bind", "source": "/a", "target": "/b"}
    trial = new_trial(tmp_path, "cpus = 2\nmemory_mb = 64\nstorage_mb = 9", phases, mounts=[mount])
    made = trial.agent_environment
    assert (made._effective_cpus, made._effective_memory_mb, made._effective_storage_mb) == (
        2,
        64,
        9,
    )
    assert [each.network_mode for each in made._phase_network_policies] == ["no-network", "public"]
    assert made._host_mounts == [mount]
    assert made._mount_targets() == ["/logs/verifier", "/logs/agent", "/logs/artifacts", "/b"]
    separate = trial._verifier_env_mounts(trial.task.config.environment)
    assert [each["target"] for each in separate] == [environment.VERIFIER_LOGS]


def test_no_capability_has_been_left_to_its_default_unseen():
    given = TightboxEnvironment.capabilities.fget(None).model_fields_set
    assert set(EnvironmentCapabilities.model_fields) - given == {
        *("stream", "gpus", "tpus", "windows", "mounted"),
        *(f"network_allowlist_{each}" for each in ("ipv6_addresses", "ipv6_cidrs")),
    }
    given = TightboxEnvironment.resource_capabilities().model_fields_set
    assert set(EnvironmentResourceCapabilities.model_fields) - given == {
        "cpu_request",
        "memory_request",
    }


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("gpus = 1", "GPU"),
        ('os = "windows"', "Windows"),
        ('network_mode = "allowlist"\nallowed_hosts = ["2001:db8::/120"]', "CIDR"),
    ],
)
def test_what_cannot_be_given_is_refused(tmp_path, keys, complaint):
    task = HarborTask("FROM scratch", "", "", keys, files={"tests/test.bat": ""})
    config = TrialConfig(
        task={"path": task.write(tmp_path / "task")},
        trials_dir=tmp_path,
        environment={"import_path": ENVIRONMENT},
    )
    with pytest.raises((RuntimeError, ValueError), match=complaint):
        asyncio.run(Trial.create(config))


def test_the_verifier_begins_by_clearing_the_rewards():
    sandbox = Mock(os=TaskOS.LINUX, exec=AsyncMock(return_value=SimpleNamespace(return_code=0)))
    asyncio.run(Verifier(Mock(), Mock(), sandbox)._remove_reward_files())
    sandbox.exec.assert_called_once_with(command=environment.CLEARING_REWARDS, user="root")
    paths = EnvironmentPaths.for_os(TaskOS.LINUX)
    assert str(paths.tests_dir) == environment.TESTS
    assert (paths.reward_text_path.name, paths.reward_json_path.name) == environment.REWARDS


def test_our_errors_leave_a_trial_with_no_grade():
    for kind in (PermissionDeniedError, RuntimeRequestError, SandboxBuildFailedError):
        policy = policy_for(kind.__name__)
        assert not (policy.should_grade or policy.has_valid_reward)
    assert not policy_for(PermissionDeniedError.__name__).should_retry


def test_harbors_own_container_is_kept_alive_the_same_way():
    for path in (COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH):
        assert ", ".join(f'"{word}"' for word in KEEP_ALIVE) in Path(path).read_text()


def test_another_version_is_refused():
    program = (
        "import importlib.metadata as m; m.version = lambda _: '0.27.0'; import tightbox.harbor"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "needs Harbor 0.26, and this is 0.27.0" in done.stderr
