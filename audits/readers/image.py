"""Adds the files and variables of a container's image to a workload. Nothing is started."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from tightbox.audits.workload import Access, Place, Text, Tree, Unknown, Workload
from tightbox.sandboxes.errors import SandboxError

SEARCHED = (
    "state.git-history",
    "state.other-trials",
    "credentials.foreign-secrets",
    "observation.grader",
)
"""The analysers that cannot hold while any of a workload's files are unknown."""


def with_image(
    workload: Workload, image: str, place: Place, overridden: Collection[str] = ()
) -> Workload:
    """`image` is a name or an id. The workload has values of its own for `overridden`."""
    # The Docker SDK is slow to load.
    from tightbox.sandboxes.docker.client import connect

    try:
        if not (found := connect().find_image(image)):
            raise SandboxError(f"The Docker engine does not have it. Run: docker pull {image}")
    except SandboxError as error:
        unknown = Unknown(SEARCHED, f"The image {image} was not searched. {error}")
        return replace(workload, unknowns=(*workload.unknowns, unknown))
    variables = (each.partition("=") for each in (found.get("Config") or {}).get("Env") or ())
    texts = (
        Text("image", name, os.fsencode(value), f"image.env.{name}", place)
        for name, _, value in variables
        if name not in overridden
    )
    tree = Tree("image", Path(found["Id"]), "/", Access.COPY, "image:", place)
    return replace(workload, trees=(tree, *workload.trees), texts=(*workload.texts, *texts))
