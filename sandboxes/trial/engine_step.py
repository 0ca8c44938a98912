"""Runs a RUN in a container, for a caller who has an engine and no subordinate ids.

On the native backend that caller has one user, and the engine would enforce the wrong owners.
"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from tightbox.netpolicy.task import RUNC, SandboxConfig, Volume
from tightbox.sandboxes.aio import in_thread
from tightbox.sandboxes.baseline.baseline import Image
from tightbox.sandboxes.cache import cached, remove_tree
from tightbox.sandboxes.docker.backend import DockerBackend
from tightbox.sandboxes.docker.build_layers import layer_of, showing
from tightbox.sandboxes.docker.runtime_bundle import INSIDE
from tightbox.sandboxes.docker.transfer import loaded
from tightbox.sandboxes.dockerfile.records import Layers
from tightbox.sandboxes.dockerfile.words import Refused
from tightbox.sandboxes.images.store import add_image
from tightbox.sandboxes.layers.layer import FILE, LISTING, write_listing
from tightbox.sandboxes.native.step_mounts import OWN_FOLDER
from tightbox.sandboxes.spec import Bind, File, SandboxSpec
from tightbox.sandboxes.trial.build_step import StepTrial
from tightbox.system.paths import is_within


class EngineStepTrial(StepTrial):
    """A mount is a volume that the engine fills from the image. So a cache always starts empty."""

    backend: DockerBackend
    uses_engine = True

    def _config(self) -> SandboxConfig:
        mounts = zip(self._targets(), self._ground.views, strict=True)
        volumes = (
            Volume(target, target, view.mount.is_writable)
            for target, view in mounts
            if not view.is_file
        )
        own = super()._config()
        return replace(own, backend="docker", runtime=RUNC, storage=None, volumes=tuple(volumes))

    def _targets(self) -> list[str]:
        return [self._due.lower.tree.resolve(e.mount.target)[0] for e in self._ground.views]

    async def _prepare(self) -> None:
        await in_thread(self._load)

    def _load(self) -> None:
        engine, lower = self.backend.engine, self._due.lower
        mounts = zip(self._targets(), self._ground.views, strict=True)
        for target, view in sorted(mounts, key=lambda each: each[0]):
            lower = showing(lower, view, target)
        # In place of the backend's own check, which reads a listing of the image.
        if any(lower.tree.resolve(each)[0] != each for each in (INSIDE, OWN_FOLDER)):
            raise Refused(f"In a container, {INSIDE} and /dev cannot be links. Remove the link.")
        system = cached("build-systems", "unlisted", lambda e: write_listing(e / LISTING, {}))
        self._resources.callback(system.release)
        platform = {"os": "linux", "architecture": engine.api.version()["Arch"]}
        found = loaded(engine, add_image(platform, lower.layers))["Id"]
        image = Image(found, found, {}, ())
        self.baseline = replace(self.baseline, entries={"system": system}, image=image)
        self._resources.callback(remove_tree, own := engine.owner.new_scratch())
        self._own_folder, self._stores = own, self._with_authority()

    def _with_authority(self) -> list[File]:
        lower, pem = self._due.lower, self._authority.certificate_pem.encode()
        found = dict(map(lower.tree.resolve, self._bundles()))
        items = {path: node.item for path, node in found.items() if node and node.item.kind == FILE}
        return [
            File(path, b"".join([pem, *content]), mode=items[path].mode)
            for path, content in lower.contents(items)
        ]

    def _make_spec(self) -> SandboxSpec:
        spec, files = self._plain_spec(), [*self._stores]
        for file in spec.files:
            if not is_within(file.path, OWN_FOLDER):
                files.append(file)
                continue
            path = self._own_folder / Path(file.path).relative_to(OWN_FOLDER)
            for folder in (self._own_folder, path.parent):
                folder.mkdir(exist_ok=True)
                folder.chmod(0o755)
            path.write_bytes(os.fsencode(file.content))
            path.chmod(file.mode)
        binds = (Bind(str(self._own_folder), OWN_FOLDER),)
        # A step has no workspace, and nothing is done to one that lies in a mount.
        return replace(spec, workspace=OWN_FOLDER, binds=binds, files=tuple(files))

    async def _changes(self) -> Layers:
        engine, sandbox = self.backend.engine, self.backend.sandbox
        mounts = *sandbox.mounts, *self._targets()
        keep = partial(layer_of, engine, sandbox.id, self._due.lower, mounts, self._scrubber())
        return await in_thread(keep)
