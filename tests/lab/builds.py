"""Builds of Dockerfiles, in this process on a shared supervisor."""

import asyncio
import hashlib
import stat
from dataclasses import replace
from textwrap import dedent

from tests.lab.trials import task_text
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.sandboxes.dockerfile.build import built_image
from tightbox.sandboxes.dockerfile.context import ImageFiles
from tightbox.sandboxes.private_paths import hidden_from_agent
from tightbox.sandboxes.trial.setup import Preparation

TRUSTING = "network: {upstream: {extra_ca: ca.pem}}\n"
OPEN = TRUSTING + "setup: {allow: [allowed.test]}\n"

_TYPES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK, "pipe": stat.S_IFIFO}


class Builds:
    def __init__(self, supervisor, folder):
        self.supervisor, self.folder = supervisor, folder
        self.context = folder / "context"
        self.context.mkdir()
        self.steps = []
        """Those that ran."""

    def task(self, dockerfile, *parts, name="task.yaml", recipe=None, ceiling=None):
        (self.context / "Dockerfile").write_text(dedent(dockerfile))
        (path := self.folder / name).write_text(task_text("sandbox: {build: context}", *parts))
        task = load_under(path, ceiling, None)
        return replace(task, sandbox=replace(task.sandbox, recipe=recipe))

    async def image(self, task):
        hidden = list(hidden_from_agent(task, None).values())
        preparation = Preparation(task, self.supervisor, on_progress=self.steps.append)
        return await preparation.building(lambda: built_image(task, hidden))

    def build(self, *parts, **options):
        return asyncio.run(self.image(self.task(*parts, **options)))

    def read(self, image, path):
        (data,) = [b"".join(content) for _, content in ImageFiles(image.layers).contents([path])]
        return data.decode()


def files_of(image):
    """By path: the mode as ls shows it, the owners, the content, and the file's first name."""
    files, first_names = ImageFiles(image.layers), {}
    nodes = dict(sorted(files.tree.walk()))
    digests = {
        files.inode(path): hashlib.sha256(b"".join(content)).hexdigest()
        for path, content in files.contents([k for k, e in nodes.items() if e.item.kind == "file"])
    }
    return {
        path: (
            stat.filemode(_TYPES[node.item.kind] | node.item.mode),
            node.item.user,
            node.item.group,
            digests.get(node.origin, node.item.content),
            first_names.setdefault(node.origin or path, path),
        )
        for path, node in nodes.items()
    }
