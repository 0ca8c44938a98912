"""Each sample gets a Compose file's services, whose variables its metadata may fill in.

No sample gets a service that has not passed the pre-flight.
"""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from inspect_ai.util import ComposeConfig

from tightbox.api.compose import load_compose
from tightbox.api.providers import as_built, keep_as_file, run_in_thread
from tightbox.audits.certificates.settings import settings_of
from tightbox.audits.preflight import required_properties
from tightbox.audits.readers.task import read_task
from tightbox.audits.static.ceiling import unwaived_findings
from tightbox.audits.static.secrets import in_texts
from tightbox.audits.verdict import findings_of
from tightbox.inspect.config import Settings
from tightbox.inspect.layout import (
    image_of,
    implied_time_limit,
    require_preflight,
)
from tightbox.inspect.rules import chosen_policy
from tightbox.netpolicy.task import SandboxConfig, Task, check_rules_fit, part_of, parts_of
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.compose.reader import text_of
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import StoredImage

type _Variables = frozenset[tuple[str, str]]


class ComposeSamples:
    """Reads, builds and audits the file once for each set of values that the samples give it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        source = settings.source
        self._path = _written(source) if isinstance(source, ComposeConfig) else Path(str(source))
        self._text = text_of(self._path)
        self._read: dict[_Variables, Task] = {}
        self._admitted: dict[_Variables, Task] = {}
        self._images: dict[object, StoredImage] = {}
        self._audited: dict[str, Task] = {}
        """For each shape of a service, the task whose pre-flight it passed in."""
        self._lock = asyncio.Lock()

    def expect(self, metadata: Mapping[str, object]) -> None:
        """Raises if this sample's file or rules are refused. Nothing is started."""
        self._under_rules(self._task(self._variables(metadata)), metadata)

    async def admit_expected(self) -> Task:
        """Returns one of their tasks."""
        tasks = [await self._admit(each) for each in list(self._read) or [frozenset()]]
        return tasks[0]

    async def task_for(self, metadata: Mapping[str, object]) -> Task:
        return self._under_rules(await self._admit(self._variables(metadata)), metadata)

    def audited_for(self, metadata: Mapping[str, object]) -> list[Task]:
        """Those whose pre-flights this sample's task relies on."""
        task = self._admitted[self._variables(metadata)]
        return [self._audited[_shape(part_of(task, each))] for each in task.compose]

    def _variables(self, metadata: Mapping[str, object]) -> _Variables:
        names = {f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": key for key in metadata}
        return frozenset(
            (name, str(metadata[key])) for name, key in names.items() if name in self._text
        )

    def _task(self, variables: _Variables) -> Task:
        if variables not in self._read:
            time_limit = implied_time_limit(self._settings)
            task = load_compose(
                self._path, dict(variables), time_limit=time_limit, sudo=self._settings.sudo
            )
            if self._settings.setup and any(e.sandbox.build for e in parts_of(task).values()):
                task = replace(task, setup=self._settings.setup)
            self._read[variables] = load_under(task, self._settings.policy)
        return self._read[variables]

    def _under_rules(self, task: Task, metadata: Mapping[str, object]) -> Task:
        """The services start under the sample's rules, and never run under others."""
        if (policy := chosen_policy(task, metadata, is_certified=False)) is None:
            return task
        check_rules_fit(task, policy)
        return replace(task, policy=policy)

    async def _admit(self, variables: _Variables) -> Task:
        if variables not in self._admitted:
            async with self._lock:
                task = await run_in_thread(lambda stop: self._built(self._task(variables), stop))
                await self._audit(task)
                self._admitted[variables] = task
        return self._admitted[variables]

    def _built(self, task: Task, cancelled: Future[None]) -> Task:
        """Inspect often writes its logs into a folder to build, which would then be built again."""
        # A task that goes beyond its ceiling has nothing made for it. The pre-flight says why.
        if task.ceiling and unwaived_findings(task):
            return task

        def built(spec: SandboxConfig) -> SandboxConfig:
            if not spec.build:
                return spec
            if (key := (spec.build, spec.recipe, repr(task.setup))) not in self._images:
                self._images[key] = image_of(replace(task, sandbox=spec), cancelled)
            return as_built(spec, self._images[key], task.ceiling)

        services = (replace(e, sandbox=e.sandbox and built(e.sandbox)) for e in task.compose)
        return replace(task, sandbox=built(task.sandbox), compose=tuple(services), setup=None)

    async def _audit(self, task: Task) -> None:
        shapes = {each.name: _shape(part_of(task, each)) for each in task.compose}
        new = tuple(each for each in task.compose if shapes[each.name] not in self._audited)
        audited = replace(task, compose=new)
        if new:
            await require_preflight(audited, self._settings)
        if "credentials" in required_properties(self._settings.require):
            _refuse_secrets(task)
        self._audited |= {shapes[each.name]: audited for each in new}


def _shape(part: Task) -> str:
    """All of a service's settings but the texts that `_refuse_secrets` searches."""
    blank = replace(part.sandbox, env=dict.fromkeys(part.sandbox.env, ""), services=())
    return repr(settings_of(replace(part, sandbox=blank), ""))


def _refuse_secrets(task: Task) -> None:
    waivers = task.waivers_in_force
    found = [
        f"In the service {name}: {each.evidence} {each.remedy}"
        for name, part in parts_of(task).items()
        for each in findings_of("credentials.foreign-secrets", in_texts(read_task(part)), waivers)
        if not each.waiver
    ]
    if found:
        raise SandboxError("\n  ".join([f"The pre-flight of {task.path} is breached:", *found]))


def _written(config: ComposeConfig) -> Path:
    """As a file, which messages can point into. Inspect has made its paths absolute."""
    text = config.model_dump_json(by_alias=True, exclude_none=True, indent=2) + "\n"
    return keep_as_file("inspect", "compose.yaml", text)
