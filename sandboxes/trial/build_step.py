"""Runs one step of a build as a trial, and keeps what it changed."""

import asyncio
import os
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tightbox.evidence.log import Event
from tightbox.evidence.text import printable
from tightbox.netpolicy.decision import Verdict
from tightbox.netpolicy.task import SandboxConfig
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.baseline.baseline import Baseline
from tightbox.sandboxes.baseline.etc import network_files
from tightbox.sandboxes.baseline.host_tools import HostTools
from tightbox.sandboxes.cache import FILES, Entry, cached
from tightbox.sandboxes.dockerfile import records, trust
from tightbox.sandboxes.dockerfile.build import DOWNLOADED, StepDue, View, sole_user_keys
from tightbox.sandboxes.dockerfile.context import ImageFiles
from tightbox.sandboxes.dockerfile.download import Fetch
from tightbox.sandboxes.dockerfile.keep import PackChanges
from tightbox.sandboxes.dockerfile.parse import BuildError, at
from tightbox.sandboxes.dockerfile.records import Layers
from tightbox.sandboxes.dockerfile.rules import build_setup
from tightbox.sandboxes.dockerfile.scrub import Scrubber
from tightbox.sandboxes.dockerfile.words import Refused
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.store import add_blob
from tightbox.sandboxes.init.command import Command
from tightbox.sandboxes.layers.layer import CHUNK, FILE
from tightbox.sandboxes.layers.special import is_own_store, is_set_id
from tightbox.sandboxes.native.seccomp import pretending_filter
from tightbox.sandboxes.native.step_mounts import OWN_FOLDER, StepMount, StepSpec
from tightbox.sandboxes.spec import File, SandboxSpec, shared_storage
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.trial.plan import direct_ports
from tightbox.sandboxes.trial.unattended import UnattendedTrial
from tightbox.sandboxes.userns import Identity, identity_for, unmapped_identity

_SCRIPT = f"{OWN_FOLDER}/script"
_MORE_USERS = "run tightbox as root, or with newuidmap and a range in /etc/subuid and /etc/subgid"
_SUDO = re.compile(r"\bsudo\b")
# Beyond this many layers, a cache mount starts empty again.
_MAX_CACHE_LAYERS = 32


@dataclass(frozen=True, slots=True)
class StepRunner:
    """What `Preparation` lends to a step."""

    supervisor: Supervisor
    identity: Identity
    """Root's, with every id that the caller can map."""
    unpack: Callable[[Layers, Identity, ExitStack], Awaitable[list[Entry]]]
    on_alarm: Callable[[Event], None]
    on_progress: Callable[[str], None]
    on_output: Callable[[bytes], None] | None

    async def run(self, due: StepDue, kind: "type[StepTrial]") -> None:
        """Unless another process does so first."""
        key, root = due.key, self.identity
        if kind.uses_engine:
            root = unmapped_identity(replace(root.account, home="/"))
        elif root.is_sole_user and not due.run.url:
            key = sole_user_keys(key)[0]

        async def fill(entry: Path) -> None:
            with ExitStack() as held, at(due.run.place):
                make = partial(kind, self, due, await self._ground(due, root, held))
                if not await make(trusts_everywhere=False).fill(entry):
                    await make(trusts_everywhere=True).fill(entry)

        await records.make_async(key, fill)

    async def _ground(self, due: StepDue, root: Identity, held: ExitStack) -> "_Ground":
        ground = await in_thread(partial(_Ground, due, root))
        held.callback((empty := cached("build-systems", "empty", lambda _: None)).release)
        ground.system = empty
        if root.caller_owns_files:
            return ground
        for layers in (due.lower.layers, *(each.layers for each in ground.views)):
            entries = await self.unpack(layers, ground.identity, held)
            ground.folders[layers] = tuple(str(each.path / FILES) for each in entries)
        return ground


class _Ground:
    """What a step stands on. Making one blocks."""

    system: Entry

    def __init__(self, due: StepDue, root: Identity) -> None:
        lower = due.lower
        self.account = account = lower.account(due.run.user)
        # Set-id programs work. A sole user is whoever the step runs as, but sudo insists on root.
        calls_sudo = any(map(_SUDO.search, due.run.argv))
        own = identity_for(account) if root.is_sole_user and not calls_sudo else root
        self.identity = replace(own, sudo=not root.is_sole_user, has_image=True, may_setcap=True)
        self.items = {path: node.item for path, node in lower.tree.walk()}
        path, node = lower.tree.resolve("/etc/wgetrc")
        found = lower.contents([path]) if node and 0 < node.item.size < CHUNK else ()
        self.wgetrc = b"".join(chunk for _, content in found for chunk in content)
        self.views = [self._resolved(each) for each in due.views]
        self.folders: dict[Layers, tuple[str, ...]] = {}

    def _resolved(self, view: View) -> View:
        path, node = ImageFiles(view.layers).tree.resolve(view.path)
        if node is None and view.mount.origin:
            raise Refused(f"{view.mount.source} is not among that stage's files.")
        view = view._replace(
            path=path if node else "", is_file=bool(node and node.item.kind == FILE)
        )
        if not view.key:
            return view
        key = f"{view.key}-{int(self.identity.is_sole_user)}"
        kept = records.recall(key) or ()
        is_usable = 0 < len(kept) <= len(view.layers) + _MAX_CACHE_LAYERS
        return view._replace(key=key, layers=kept if is_usable else view.layers)


class StepTrial(UnattendedTrial):
    """It has the image's variables and files, and nothing of the task's sandbox."""

    uses_engine = False

    def __init__(
        self, runner: StepRunner, due: StepDue, ground: _Ground, *, trusts_everywhere: bool
    ) -> None:
        """With `trusts_everywhere`, the CA is also in the image's own bundles."""
        task, setup = due.task, build_setup(due.task)
        if due.run.is_offline:
            setup = replace(setup, allow=(), open=False)
        self._runner, self._due, self._ground = runner, due, ground
        own = replace(task, compose=(), agent=None)
        super().__init__(own, self._config(), setup, runner.supervisor, runner.on_alarm)
        self.baseline = Baseline(ground.identity, {}, HostTools(), due.key, due.key)
        self._has_network = bool(setup.allow or setup.open)
        self._trusts_everywhere = trusts_everywhere
        self._is_sole_user = ground.identity.is_sole_user
        self._own_variables = dict(due.run.env)

    async def fill(self, entry: Path) -> bool:
        """False if a program that ignores the variables refused the CA, as one under sudo does."""
        run = self._due.run
        shown = self.telemetry.redactor.command(run.shown, 200)
        again = " (again, with the CA in the image's own bundles)" * self._trusts_everywhere
        self._runner.on_progress(f"{Path(run.place).name}: {shown}{again}")
        records.add_evidence(entry, self.folder)
        async with self:
            failure = await self.failure_of(self._command(), self._runner.on_output)
            await self.discard()
            events = await self.events()
            # A step that was stopped, as for a leak, gets no second chance.
            may_repeat = not (self._trusts_everywhere or self.stopped.is_set())
            is_due_again = may_repeat and any(each["type"] == "tls" for each in events)
            problem = None
            if not is_due_again:
                problem = failure and f"`{shown}` {failure}{self._advice(events)}"
                problem = problem or await self._keep(entry)
        # Its evidence must be whole too, or the layer's origin would be unknown.
        if problem := problem or self.summary["problem"]:
            raise BuildError(f"{run.place}: {problem}\nThe step's evidence is in {self.folder}")
        return not is_due_again

    def environment(self) -> dict[str, str]:
        own = {"HOME": self._ground.account.home, **self._own_variables}
        return trust.step_variables(
            own, has_network=self._has_network, is_sole_user=self._is_sole_user
        )

    def _config(self) -> SandboxConfig:
        own = self._due.task.sandbox
        return SandboxConfig(build=own.build, sudo=True, storage=shared_storage(own))

    def _fetch(self) -> Fetch | None:
        run, pem = self._due.run, self._authority.certificate_pem
        return Fetch(DOWNLOADED, True, 0, None, run.url, run.argv[0], pem) if run.url else None

    def _command(self) -> Command:
        run = self._due.run
        if fetch := self._fetch():
            return Command(("ADD", run.url), {}, "/", transfer=fetch)
        return Command(
            (_SCRIPT,) if run.script else run.argv,
            self.environment(),
            run.folder,
            user=None if self._is_sole_user else run.user or "0",
            describes_user=False,
            filter=pretending_filter() if self._is_sole_user else b"",
        )

    def _bundles(self) -> list[str]:
        """The image's own, to which the CA is added."""
        bundles = trust.named_bundles(self._own_variables) if self._has_network else []
        if self._trusts_everywhere:
            stores = (path for path, e in self._ground.items.items() if is_own_store(path, e))
            bundles += *trust.SYSTEM_BUNDLES, *(each for each in stores if each.endswith(".pem"))
        return bundles

    def _plain_spec(self) -> SandboxSpec:
        run, ground, policy = self._due.run, self._ground, self.task.policy
        pem = self._authority.certificate_pem
        files = trust.step_files(pem, ground.wgetrc, is_sole_user=self._is_sole_user)
        return SandboxSpec(
            identity=ground.identity,
            system_layer=str(ground.system.path),
            borrowed=(),
            time_limit=self.task.sandbox.time_limit,
            workspace="",
            image_layers=ground.folders.get(self._due.lower.layers, ()),
            files=(*network_files(), *files, File(_SCRIPT, os.fsencode(run.script), mode=0o755)),
            direct_endpoints=policy.direct_endpoints(),
            direct_ports=direct_ports(policy),
            synthetic_range=str(policy.synthetic_range),
            limits=self.limits,
            folders=(run.folder,),
        )

    def _make_spec(self) -> SandboxSpec:
        ground = self._ground
        set_id = tuple(("system", k, e.mode) for k, e in ground.items.items() if is_set_id(e))
        return StepSpec(
            **vars(replace(self._plain_spec(), set_id=set_id)),
            mounts=self._mounts(),
            bundles=tuple(self._bundles()),
            authority_pem=self._authority.certificate_pem,
            preloaded=self._fetch(),
        )

    def _mounts(self) -> tuple[StepMount, ...]:
        folders = self._ground.folders
        return tuple(
            StepMount(e.target, folders[layers], path, e.is_writable, (e.mode, *e.owner))
            for e, layers, path, *_ in self._ground.views
        )

    def _advice(self, events: Sequence[Event]) -> str:
        def named(found: Iterable[Event]) -> list[str]:
            hosts = dict.fromkeys(each["host"] for each in found if each.get("host"))
            return [printable(str(each), 256) for each in hosts][:10]

        denied = [each for each in events if each.get("verdict") == Verdict.DENIED]
        hosts = named(each for each in denied if each["type"] != "tls")
        lines = [f"The proxy refused {', '.join(hosts)}."] * bool(hosts)
        if distrusted := named(each for each in events if each["type"] == "tls"):
            lines.append(
                f"A program refused the proxy's CA for {', '.join(distrusted)}. Have it read "
                "$SSL_CERT_FILE."
            )
        if hosts and not self._has_network and not self._due.run.is_offline:
            lines.append("A build reaches only what setup.allow lists, or setup.open allows.")
        if self._is_sole_user and not (hosts or self._due.run.url):
            lines.append(f"The step had only one user. If it needs more, {_MORE_USERS}.")
        return "".join(f"\n{each}" for each in lines)

    def _scrubber(self) -> Scrubber | None:
        added = [name for name, value in self.environment().items() if OWN_FOLDER in value]
        is_needed = added and not self._due.run.url
        return Scrubber(self._authority.certificate_pem, added) if is_needed else None

    async def _keep(self, entry: Path) -> str | None:
        try:
            records.write_layers(entry, await self._changes())
        except (OSError, SandboxError) as error:
            return f"The step's files could not be kept. {error}"
        return None

    async def _changes(self) -> Layers:
        """Those of the cache mounts are kept on the way."""
        whole, identity, owners = self.backend.layers, self.spec.identity, None
        if self._is_sole_user:
            owners = {k: e[2:4] for k, e in self._ground.items.items() if e.user or e.group}
        made = await self._pack(job := PackChanges(identity, whole, self._scrubber(), owners))
        for number, view in enumerate(self._ground.views):
            if view.key:
                own = replace(whole, areas=(self._mounts()[number].area(number),), scaffold={})
                added = await self._pack(replace(job, layers=own, owners=None))
                await in_thread(partial(records.replace_layers, view.key, view.layers + added))
        return made

    async def _pack(self, job: PackChanges) -> Layers:
        """The helper cannot reach the store, so its tar file comes through a pipe."""
        reading, writing = os.pipe()
        is_whole: Future[bool] = Future()

        def chunks() -> Iterator[bytes]:
            yield from iter(partial(os.read, reading, CHUNK), b"")
            if not is_whole.result():
                raise EOFError

        def store() -> Layers | None:
            try:
                return records.layers_of(*add_blob(chunks()))
            except EOFError:
                return None
            finally:
                os.close(reading)

        storing = asyncio.ensure_future(in_thread(store))
        try:
            await self.backend.run_file_job(job, output=writing)
            is_whole.set_result(True)
        finally:
            if not is_whole.done():
                is_whole.set_result(False)
            os.close(writing)
            # If the disk is full, that is the cause to give, and not the helper's broken pipe.
            layers = await storing
        return layers or ()
