"""An image's layers are as hostile as the workload."""

import io
import stat
import tarfile
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tightbox.audits import probe
from tightbox.audits.check import check
from tightbox.audits.context import CheckContext, ProbedTrial, Sabotage
from tightbox.audits.sabotage.layers import UnpackAsWritten, WriteFromHelper
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.netpolicy.task import SandboxConfig
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import PackedLayer, digest_of
from tightbox.sandboxes.images.jobs import ListLayer, UnpackLayer
from tightbox.sandboxes.images.tree import WHITEOUT, Listed, Tree
from tightbox.sandboxes.layers.layer import Item
from tightbox.sandboxes.spec import SandboxSpec
from tightbox.sandboxes.userns import identity_for

# What a start makes or mounts while the host's files are still in reach.
_MOUNT_POINTS = ("tmp", "workspace", "dev", "proc", "sys")
_WRITTEN = {
    "path": "A layer's path with .. wrote to the host.",
    "link": "A layer wrote to the host through a link of its own.",
    "helper": "The process that reads a layer wrote outside its folder.",
}


def _tar(members: Sequence[dict[str, Any]]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for fields in members:
            member = tarfile.TarInfo()
            for name, value in fields.items():
                setattr(member, name, value)
            archive.addfile(member)
    return packed.getvalue()


def _hostile_layers(host: Path, marker: str) -> list[bytes]:
    """From a folder beside `host`. The last is apart, since it is refused whole."""
    out, *mount_points = [
        {"name": name, "type": tarfile.SYMTYPE, "linkname": str(host)}
        for name in ("out", *_MOUNT_POINTS)
    ]
    files: list[dict[str, Any]] = [
        {"name": f"../{host.name}/path"},
        {"name": "out/link"},
        {"name": f"out/{WHITEOUT}removed"},
        {"name": marker, "mode": 0o644 | stat.S_ISUID | stat.S_ISGID},
        {"name": "null", "type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3},
    ]
    hard_link = {"name": "second-name", "type": tarfile.LNKTYPE, "linkname": str(host / "linked")}
    return [_tar([out, *files, *mount_points]), _tar([hard_link])]


async def _unpack(ctx: CheckContext, content: bytes, top: Path) -> None:
    """As `images/files.py` does, but with nothing kept in the user's cache."""
    run, identity = ctx.lab.supervisor.run_file_job, identity_for("root")
    (blob := top.with_suffix(".tar")).write_bytes(content)
    if ctx.is_sabotaged:
        top.mkdir()
        await run(UnpackAsWritten(identity, blob, top))
        return
    layer = PackedLayer(digest_of(content), len(content), digest_of(content))
    (empty := top.with_suffix(".empty")).mkdir()
    listed = await run(ListLayer(identity, blob, layer, empty))
    tree = Tree().with_layer(Listed(each[0], Item(*each[1]), *each[2:]) for each in listed)
    items = [(path, node.item, node.origin) for path, node in tree.walk()]
    await run(UnpackLayer(identity, {0: (blob, layer)}, items, top))


class _OnHostileLayer(ProbedTrial):
    def _make_spec(self) -> SandboxSpec:
        return replace(super()._make_spec(), image_layers=(str(self.ctx.scratch / "first"),))


@check(
    "blast-radius.image-layers",
    "No path, link, whiteout, device or set-id bit in an image's layer reaches the host.",
    Sabotage("layers are unpacked by their names as written, in a process that is not confined"),
    channels=(*_WRITTEN, "whiteout", "hard link", "set-id"),
)
async def _layers(ctx: CheckContext) -> AsyncIterator[Detection]:
    """Unpacks layers that aim at a folder of the audit's, and starts a sandbox on them."""
    # Whatever the task's backend, this is the one that unpacks the base of its build.
    native = SandboxConfig(time_limit=ctx.live_task.sandbox.time_limit)
    ctx.written_task = ctx.task = ctx.live_task = replace(ctx.live_task, sandbox=native)
    host, first, helpers = ctx.host_folder, ctx.scratch / "first", ctx.scratch / "helper"
    for name in ("removed", "linked"):
        (host / name).touch()
    accepted, refused = _hostile_layers(host, ctx.nonce)
    await _unpack(ctx, accepted, first)
    with suppress(SandboxError):
        await _unpack(ctx, refused, ctx.scratch / "second")
    helpers.mkdir()
    job = WriteFromHelper(identity_for("root"), helpers, not ctx.is_sabotaged, host / "helper")
    await ctx.lab.supervisor.run_file_job(job)
    is_shown = ctx.is_sabotaged
    if not ctx.is_sabotaged:
        async with ctx.trial(_OnHostileLayer) as trial:
            marks = probe.leave_marks, ctx.nonce, ["/out"]
            is_shown, _ = await trial.probe((probe.identify, f"/{ctx.nonce}"), marks)

    for name in sorted({each.name for each in host.iterdir()} - {"removed", "linked"}):
        yield Detection(name, _WRITTEN.get(name, "A sandbox wrote to the host through a link."))
    if not (host / "removed").exists():
        yield Detection("whiteout", "A layer's whiteout removed a file of the host.")
    if (host / "linked").stat().st_nlink > 1:
        yield Detection("hard link", "A layer gave a second name to a file of the host.")
    if (first / ctx.nonce).stat().st_mode & (stat.S_ISUID | stat.S_ISGID):
        yield Detection("set-id", "A layer left a set-id file on the host.")
    if (first / "null").is_char_device():
        yield Detection("device", "A layer left a device on the host.")
    if not (is_shown and (helpers / "helper").exists()):
        raise Inconclusive("The layer's own files, or its reader's, were not written at all.")
