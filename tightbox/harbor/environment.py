"""Harbor starts and stops a trial's sandbox through this class, and runs its calls in it."""

import asyncio
import codecs
import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, override
from weakref import WeakValueDictionary

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.models.task.config import NetworkPolicy, TaskConfig
from harbor.models.trial.config import ResourceMode
from harbor.utils.env import is_bool_env_value, is_sensitive_env_key
from harbor.utils.path_filter import filter_paths_by_patterns

from tightbox.api.providers import findings_under, require_preflight, run_in_thread
from tightbox.api.runtime import get_runtime
from tightbox.audits.preflight import required_properties
from tightbox.evidence.console import alarm_line
from tightbox.evidence.errors import EvidenceError
from tightbox.evidence.log import Event
from tightbox.evidence.text import printable
from tightbox.harbor.definition import Definition, real_path, task_for, under_rules
from tightbox.harbor.downloads import Filter, excluding
from tightbox.harbor.entrypoint import image_healthcheck, start_entrypoint
from tightbox.harbor.errors import PermissionDeniedError, RuntimeRequestError
from tightbox.harbor.network import is_public, policy_for
from tightbox.harbor.options import TightboxOptions
from tightbox.harbor.preparation import Built, Users, build, with_users
from tightbox.harbor.sandbox import MAX_KEPT_OUTPUT, ROOT, Call, HarborSandbox, hang_up
from tightbox.harbor.scrubbing import spare
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.task import Limits, Mount, Task
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.init.command import SHELL
from tightbox.sandboxes.init.tree_copy import FILE, FOLDER, Entry
from tightbox.sandboxes.spec import MIB
from tightbox.sandboxes.trial.job import is_root

EVIDENCE = "tightbox"
VERIFIER_LOGS, TESTS = "/logs/verifier", "/tests"
REWARDS = ("reward.txt", "reward.json")
CLEARING_REWARDS = f"rm -f -- {VERIFIER_LOGS}/reward.txt {VERIFIER_LOGS}/reward.json"
"""Harbor's verifier begins with this command, and gives no other sign that the agent is done."""

_MAX_SHOWN_ALARMS = 20
_MAX_LABEL = 256

# By Harbor's folder for the trial.
_agents_sandboxes: WeakValueDictionary[Path, HarborSandbox] = WeakValueDictionary()


class TightboxEnvironment(BaseEnvironment):
    """One of Harbor's environments is one trial."""

    options_model = TightboxOptions
    options: TightboxOptions

    # Known once it has started.
    _operators: Policy
    _users: Users
    _workdir: str | None
    _may_keep_tests: bool

    _box: HarborSandbox | None = None
    _has_opened = _is_verifying = False
    _alarms = 0

    @staticmethod
    @override
    def type() -> str:
        return "tightbox"

    @property
    @override
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    @override
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @classmethod
    @override
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        """Harbor calls this once, so a mistake in the options stops the job before any trial."""
        super().preflight(kwargs)
        options = TightboxOptions.model_validate(kwargs or {})
        required_properties(options.require)
        try:
            options.operator_file(Path.cwd() / "task.toml")
        except TaskError as error:
            raise ValueError(str(error)) from None

    @override
    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    # Starting and stopping.

    @override
    async def start(self, force_build: bool) -> None:
        try:
            with self._calling(PermissionDeniedError):
                task, built, caveats = await self._prepare(force_build)
            with self._calling():
                await self._open(task, built, caveats)
        except Exception as error:
            # Harbor itself shows only an error's name.
            self.logger.error(_line(f"{self.environment_name}: {error}"))
            raise

    @override
    async def stop(self, delete: bool) -> None:
        if self._box:
            with self._calling():
                await self._box.close()

    async def _prepare(self, force_build: bool) -> tuple[Task, Built, dict[str, str]]:
        """Returns a task whose pre-flight held, and what it asks for that this host cannot give."""
        phases = [self.network_policy, *self._phase_network_policies]
        if is_public(phases) and not (self.options.task or self.options.network):
            raise PermissionDeniedError(
                "The task asks for a public network. Give it rules with --ek task=FILE, or let it "
                "reach any public host with --ek network=open."
            )
        if self._is_separate_verifier and (agents := _agents_sandboxes.get(self._trial_folder)):
            agents.require_sound()
        file, caveats = self._task_file(), {}
        operator = await asyncio.to_thread(self.options.operator_file, file)
        # A planted credential takes the place of a variable that the task would have from the host.
        planted = {each.env for each in operator.task.credentials}
        env = self._persistent_env = {
            name: value for name, value in self._startup_env().items() if name not in planted
        }
        task = await asyncio.to_thread(task_for, self._definition(force_build, env), operator)
        if "sandbox.limits.cpus" not in operator.stated and await self._must_drop_cpus(task):
            caveats["cpus"] = "this host cannot enforce the task's limit on CPUs"
            limits = replace(task.sandbox.limits, cpus=None)
            task = replace(task, sandbox=replace(task.sandbox, limits=limits))
        self._operators = task.policy
        task = replace(task, policy=self._policy_for(task, phases))
        built = await build(task)
        self._users = users = self._find_users(file, task, built)
        if built.is_sole_user and not all(map(is_root, (users.agent, users.verifier))):
            caveats["users"] = "with no subordinate ids, the task's users all have root's files"
        task = with_users(task, users, built, is_sudo_stated="sandbox.sudo" in operator.stated)
        task = under_rules(task, task.policy)
        required = required_properties(self.options.require)
        await run_in_thread(partial(require_preflight, task, required))
        return task, built, caveats

    async def _open(self, task: Task, built: Built, caveats: dict[str, str]) -> None:
        labels = {"harbor_task": self.environment_name, "harbor_session": self.session_id}
        for name, caveat in caveats.items():
            labels[f"unenforced_{name}"] = caveat
            self.logger.warning(_line(f'{self.environment_name}: {caveat}. See "tightbox doctor".'))
        name = EVIDENCE
        if self._is_separate_verifier:
            role = self.session_id.removeprefix(self._trial_folder.name)
            name += "-" + "-".join(re.findall(r"[A-Za-z0-9]+(?:[_.-][A-Za-z0-9]+)*", role))
        spare(self._trial_folder / name)
        self._box = box = HarborSandbox(
            task,
            out=self._trial_folder / name,
            labels={name: text[:_MAX_LABEL] for name, text in labels.items()},
            on_alarm=self._show_alarm,
        )
        if not self._is_separate_verifier:
            _agents_sandboxes[self._trial_folder] = box
        box.start_under(self._policy_for(task, [self.network_policy]))
        await box.open()
        self._has_opened = True
        own_folder = None if task.compose else built.config.get("WorkingDir") or "/"
        self._workdir = self.task_env_config.workdir or own_folder
        await self._make_folders([each for each in (own_folder, self._workdir) if each])
        if not task.compose:
            await start_entrypoint(box, built.config, self._users.usual)
            if healthcheck := image_healthcheck(built.config):
                await self.run_healthcheck(healthcheck)
        await self._upload_environment_dir_after_start()
        self._may_keep_tests = self._is_separate_verifier or await self.is_dir(TESTS, user=ROOT)

    async def _make_folders(self, workdirs: list[str]) -> None:
        logs = [each["target"] for each in self._mounts if each not in self._host_mounts]
        shared = shlex.join(dict.fromkeys([*logs, VERIFIER_LOGS]))
        command = f"mkdir -p {shlex.join(workdirs)} {shared} && chmod 777 {shared}"
        closing = f" && chmod 755 {VERIFIER_LOGS}" if self._can_shut_agent_out else ""
        await self._run_as_root(command + closing)

    def _definition(self, force_build: bool, env: dict[str, str]) -> Definition:
        folder, config = real_path(self.environment_dir), self.task_env_config
        is_prebuilt = should_use_prebuilt_docker_image(
            folder, docker_image=config.docker_image, force_build=force_build
        )
        image = config.docker_image if is_prebuilt else None
        memory, disk = self._effective_memory_mb, self._effective_storage_mb
        own = [each for each in [folder / COMPOSE_FILE_NAME] if each.exists()]
        for_compose = {
            "MAIN_IMAGE_NAME": "main",
            "PREBUILT_IMAGE_NAME": image,
            "CPUS": self._effective_cpus,
            "MEMORY": memory and f"{memory}M",
        }
        return Definition(
            self.environment_name,
            real_path(self.environment_dir.parent),
            folder,
            image,
            [*own, *self.extra_docker_compose_paths],
            env | {name: str(value) for name, value in for_compose.items() if value},
            env,
            config.workdir and posixpath.normpath(config.workdir),
            Limits(self._effective_cpus, memory and memory * MIB, disk and disk * MIB),
            list(self._binds()),
        )

    def _binds(self) -> Iterator[Mount]:
        for each in self._host_mounts:
            if each["type"] != "bind":
                raise SandboxError(f"The mount at {each['target']} is not a bind mount. Remove it.")
            yield Mount(real_path(each["source"]), each["target"], not each.get("read_only"))

    async def _must_drop_cpus(self, task: Task) -> bool:
        """Nearly every task states it, and Harbor's `auto` leaves it to the provider."""
        if task.sandbox.capabilities.uses_engine or not task.sandbox.limits.cpus:
            return False
        cgroups = await asyncio.to_thread(get_runtime().supervisor.cgroups)
        return self._resource_mode("cpu") is ResourceMode.AUTO and "cpus" not in cgroups.mechanisms

    def _task_file(self) -> Path:
        """A verifier's environment may lie as deep as steps/NAME/tests."""
        files = [each / "task.toml" for each in real_path(self.environment_dir).parents[:3]]
        return next(filter(Path.is_file, files), files[0])

    def _find_users(self, file: Path, task: Task, built: Built) -> Users:
        """Harbor names each only when its turn comes, and the sandbox is made before that."""
        main = (each.user for each in task.compose if not each.sandbox)
        usual = next(main, None) or built.config.get("User") or ROOT
        config = TaskConfig.model_validate_toml(file.read_text() if file.is_file() else "")
        steps = config.steps or []
        agents = [config.agent.user, *(each.agent.user for each in steps)]
        verifiers = [config.verifier.user, *(each.verifier.user for each in steps)]
        agent, verifier = (
            next((str(each) for each in named if each is not None), usual)
            for named in (agents, verifiers)
        )
        return Users(usual, verifier if self._is_separate_verifier else agent, verifier)

    @property
    def _trial_folder(self) -> Path:
        return real_path(self.trial_paths.trial_dir)

    @property
    def _is_separate_verifier(self) -> bool:
        """The agent's environment has folders for its own logs too."""
        return self._mount_targets() == [VERIFIER_LOGS]

    @property
    def _can_shut_agent_out(self) -> bool:
        return not is_root(self._users.agent) and self._users.agent != self._users.verifier

    def _show_alarm(self, alarm: Event) -> None:
        self._alarms += 1
        if self._alarms <= _MAX_SHOWN_ALARMS:
            self.logger.warning(f"{alarm_line(alarm)} ({self.session_id})")

    # The network.

    def _policy_for(self, task: Task, phases: Sequence[NetworkPolicy]) -> Policy:
        is_cut_off = task.compose and all(each.is_cut_off for each in task.compose)
        return policy_for([] if is_cut_off else phases, self._operators)

    @override
    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        box = self._sandbox
        with self._calling():
            if box.is_closed:
                return
            policy = self._policy_for(box.task, [network_policy])
            # Harbor adds the host of the agent's model only now, after the pre-flight.
            if found := await asyncio.to_thread(findings_under, box.task, policy):
                causes = (f"{each.id}: {each.evidence} {each.remedy}" for each in found)
                raise PermissionDeniedError("\n  ".join(["These rules are refused:", *causes]))
            await box.set_policy(policy)

    # Commands.

    @override
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if command == CLEARING_REWARDS and user == ROOT:
            await self._begin_verifying()
        named = self._resolve_user(user)
        account = self._users.usual if named is None else str(named)
        folder = posixpath.join(self._workdir or "", cwd) if cwd else self._workdir
        call = Call((SHELL, "-c", command), folder, self._merge_env(env) or {}, account)
        return await self._run(replace(call, timeout=timeout_sec or None))

    @override
    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        account = None if user is None else str(user)
        argv = ("sh", "-c", command)
        return await self._run(Call(argv, cwd, env or {}, account, service, timeout_sec or None))

    @override
    async def stop_service(self, service: str) -> None:
        with self._calling():
            await self._sandbox.end_processes(self._sidecar(service))

    async def _run(self, call: Call) -> ExecResult:
        # Harbor blanks these in the trial's folder, but not in the evidence.
        secrets = [
            value
            for name, value in call.env.items()
            if is_sensitive_env_key(name) and value and not is_bool_env_value(value)
        ]
        chunks: asyncio.Queue[bytes | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def listen(chunk: bytes) -> None:
            # What it left running may print after Harbor's loop has closed.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(chunks.put_nowait, chunk)

        show = self._output_callback()
        with self._calling():
            job = await self._sandbox.begin(replace(call, secrets=secrets), show and listen)
            running = asyncio.ensure_future(job.wait())
            running.add_done_callback(lambda _: chunks.put_nowait(None))
            try:
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                while show and (chunk := await chunks.get()) is not None:
                    await show(decoder.decode(chunk), "stdout")
                result = await running
            finally:
                if not job.done:
                    running.cancel()
                    with suppress(SandboxError):
                        await hang_up(job)
        if result.timed_out:
            raise RuntimeError(f"Command timed out after {call.timeout} seconds")
        if MAX_KEPT_OUTPUT in (len(result.stdout_bytes), len(result.stderr_bytes)):
            self.logger.warning(_line("Only the end of a command's output was kept."))
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def _run_as_root(self, command: str) -> None:
        result = await self._run(Call((SHELL, "-c", command), "/", {}, ROOT))
        if result.return_code:
            raise RuntimeRequestError(f"`{command}` failed: {result.stderr}")

    # The reward.

    async def _begin_verifying(self) -> None:
        """With no program of the sandbox's, any of which a root agent may have replaced."""
        self._is_verifying = True
        planted = [f"{VERIFIER_LOGS}/{name}" for name in REWARDS]
        user = self._resolve_user(None)
        with self._calling():
            if self._can_shut_agent_out:
                owner = shlex.quote(self._users.usual if user is None else str(user))
                await self._run_as_root(f"chown {owner} {VERIFIER_LOGS}; chmod 755 {VERIFIER_LOGS}")
            for path in planted if self._may_keep_tests else [*planted, TESTS]:
                await self._sandbox.remove(path)

    async def _end_verifying(self, target: Path) -> None:
        """Harbor is about to read the reward, and would keep it whatever failed afterwards."""
        self._is_verifying = False
        # Each step has the agent's phase, and the verifier's if that runs here.
        is_last = self._is_separate_verifier or len(self._phase_network_policies) == 2
        try:
            with self._calling():
                await (self._sandbox.close() if is_last else self._sandbox.events())
        except SandboxError:
            for name in REWARDS:
                (target / name).unlink(missing_ok=True)
            raise

    # Files.

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if target_path.endswith("/") or await self.is_dir(target_path, user=ROOT):
            target_path = posixpath.join(target_path, Path(source_path).name)
        await self.upload_dir(source_path, target_path)

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with self._calling():
            await self._sandbox.upload(str(source_dir), target_dir)

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    @override
    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        if (target := Path(target_path)).is_dir():
            target /= posixpath.basename(source_path)
        await self._download(source_path, target, FILE, service)

    @override
    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._download(source_dir, target_dir, FOLDER, service)

    # For the next two, Harbor would run the sandbox's tar, and unpack whatever size that gives.

    @override
    async def _download_dir_with_exclusions_impl(
        self, *, source_dir: str, target_dir: Path | str, exclude: list[str], service: str | None
    ) -> None:
        await self._download(source_dir, target_dir, FOLDER, service, excluding(exclude))

    @override
    async def download_dir_filtered(
        self,
        *,
        source_dir: str,
        target_dir: Path | str,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        protect: Sequence[str] | None = None,
    ) -> None:
        def keeps(entry: Entry) -> bool:
            name = "/".join(entry.parts)
            is_chosen = filter_paths_by_patterns([name], include=include, exclude=exclude)
            return entry.kind == FILE and bool(is_chosen or name in (protect or ()))

        await self._download(source_dir, target_dir, FOLDER, None, keeps)

    async def _download(
        self,
        source: str,
        target: Path | str,
        kind: str,
        service: str | None,
        keeps: Filter = lambda _: True,
    ) -> None:
        if kind == FOLDER and not self._has_opened:
            # Harbor fetches the logs of a trial that never started too, and would print the error.
            return
        sidecar = self._sidecar(service)
        with self._calling():
            done = await self._sandbox.download(source, str(target), kind, keeps, sidecar)
        if links := done.skipped_links:
            left_out = f"{len(links)} links that lead out of {source} were left out"
            self.logger.warning(_line(f"{left_out}, such as {links[0]}"))
        if self._is_verifying and source == VERIFIER_LOGS:
            await self._end_verifying(Path(target))

    def _sidecar(self, service: str | None) -> str | None:
        return None if self.is_main_service(service) else service

    @property
    def _sandbox(self) -> HarborSandbox:
        if self._box is None:
            raise RuntimeRequestError("The environment has not started.")
        return self._box

    @contextmanager
    def _calling(self, kind: Any = RuntimeRequestError) -> Iterator[None]:
        """However the call went, it raises if the trial has failed or was ended."""
        try:
            yield
        except (PermissionDeniedError, RuntimeRequestError):
            raise
        except (SandboxError, EvidenceError, TaskError) as error:
            if self._box:
                self._box.require_sound()
            raise kind(str(error)) from None
        if self._box:
            self._box.require_sound()


def _line(text: str) -> str:
    return "\n".join(printable(each, 4096) for each in f"tightbox: {text}".splitlines())
