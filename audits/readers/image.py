"""Adds the files and variables of a container's image to a workload. Nothing is started."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from tightbox.audits.workload import Access, Place, Text, Tree, Unknown, Workload
from tightbox.sandboxes.errors import SandboxError
from tightbox.sandboxes.images.image import PackedLayer, Settings, StoredImage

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
    variables = Settings.of(found.get("Config")).env
    return _with_parts(workload, found["Id"], None, variables, place, overridden)


def with_stored_image(
    workload: Workload, image: StoredImage, place: Place, overridden: Collection[str] = ()
) -> Workload:
    return _with_parts(workload, image.id, image.layers, image.settings.env, place, overridden)


def _with_parts(
    workload: Workload,
    id: str,
    layers: tuple[PackedLayer, ...] | None,
    variables: Mapping[str, str],
    place: Place,
    overridden: Collection[str],
) -> Workload:
    texts = (
        Text("image", name, os.fsencode(value), f"image.env.{name}", place)
        for name, value in variables.items()
        if name not in overridden
    )
    tree = Tree("image", Path(id), "/", Access.COPY, "image:", place, layers=layers)
    return replace(workload, trees=(tree, *workload.trees), texts=(*workload.texts, *texts))
