"""Gives a grader's container a throw-away copy of the agent's files and writable mounts.

A mount's host folder is mounted read-only at another place, from which PID 1 fills a new volume.
"""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tightbox.sandboxes.docker.diff import ContainerLayerContext, FetchedInventory
from tightbox.sandboxes.docker.spec import Plan
from tightbox.sandboxes.layers.layer import FOLDER, GONE, Item, Layer
from tightbox.sandboxes.layers.overlay import copy_attributes
from tightbox.sandboxes.native.grader_links import BLANK_FILE, GraderSpec
from tightbox.sandboxes.spec import Bind
from tightbox.system.layout import GRADERS_OWN, TRIAL_FOLDER
from tightbox.system.paths import is_within

_ORIGINALS = f"{TRIAL_FOLDER}/.mounts"


def graded_layer(spec: GraderSpec, context: ContainerLayerContext, fetched: Path) -> Layer:
    """The agent's changes that the grader is to have. Blocks."""
    if not spec.sees_machine:
        return FetchedInventory(context, fetched, spec.workspace).layer
    whole = FetchedInventory(context, fetched).layer
    if whole.get(spec.workspace, Item(FOLDER)).kind == GONE:
        # The grader needs a place to start in, so it is only emptied.
        del whole[spec.workspace]
        whole = FetchedInventory(context, fetched, spec.workspace).layer | whole
    return {path: whole[path] for path in sorted(whole) if not is_within(path, *GRADERS_OWN)}


def with_graders_mounts(plan: Plan, scratch: Path) -> Plan:
    """Blocks. A mount that holds more than the default limit on disk stays read-only."""
    spec = plan.guest.spec
    assert isinstance(spec, GraderSpec)
    (blank := scratch / "empty").touch()
    blank.chmod(0o444)
    binds, own, copies = [], [*plan.own_binds, Bind(str(blank), BLANK_FILE)], {}
    for number, bind in enumerate(spec.binds):
        source, copy = Path(bind.source), scratch / str(number)
        if is_within(bind.target, TRIAL_FOLDER):
            # The log is the caller's alone, and the grader may run as any user.
            shutil.copyfile(source, copy)
            copy.chmod(0o644)
            binds.append(replace(bind, source=str(copy)))
        elif bind.target not in spec.agents_mounts or not _fits(source, spec.limits.disk):
            binds.append(bind)
        elif source.is_dir():
            copies[bind.target] = f"{_ORIGINALS}/{number}"
            own.append(replace(bind, target=copies[bind.target]))
        else:
            binds.append(_copy_of_file(bind, copy))
    volumes = [
        # Without NoCopy the engine would fill it with what the image has there.
        {"Type": "volume", "Target": target, "VolumeOptions": {"NoCopy": True}}
        for target in copies
    ]
    guest = replace(plan.guest, copies=copies)
    return replace(plan, guest=guest, binds=binds, own_binds=own, volumes=volumes)


def _copy_of_file(bind: Bind, copy: Path) -> Bind:
    if os.path.isfile(bind.source):
        with suppress(PermissionError):
            shutil.copyfile(bind.source, copy)
            copy_attributes(str(copy), os.stat(bind.source))
            return Bind(str(copy), bind.target, writable=True)
    return bind


def _fits(source: Path, room: int) -> bool:
    beneath = (parent / name for parent, _, names in source.walk() for name in names)
    for path in beneath if source.is_dir() else [source]:
        with suppress(OSError):
            room -= path.lstat().st_size
        if room < 0:
            return False
    return True
