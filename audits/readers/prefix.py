"""Reads the sandbox of a command prefix as a workload: from inside, and from an engine's flags."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tightbox.audits.readers.compose import read_service
from tightbox.audits.readers.compose_service import Service
from tightbox.audits.readers.image import SEARCHED, with_image
from tightbox.audits.readers.inside import FROM_MOUNTS, Facts, MountEntry, read_inside
from tightbox.audits.readers.run_flags import SERVICE, Run, read_run
from tightbox.audits.verdict import PROPERTIES
from tightbox.audits.workload import Given, Grant, Place, Unknown, Workload
from tightbox.netpolicy.errors import TaskError
from tightbox.sandboxes.compose.project import load_project
from tightbox.system.syscalls import memfd_create

_LIMIT_FLAGS = {"mem_limit": "--memory", "cpus": "--cpus", "pids_limit": "--pids-limit"}
_HIDDEN_FLAGS = (
    "The sandbox is a container whose flags and image the prefix does not show. Give the engine's "
    "run command itself, or the Compose file."
)


def read_prefix(
    words: Sequence[str], facts: Facts | None, later: Sequence[MountEntry] = ()
) -> Workload:
    """`facts` is what the sandbox said of itself, if it ran. `later` is as for `read_inside`."""
    inside = read_inside(facts, later) if facts else Workload()
    run = read_run(words, os.environ)
    unknowns = list(inside.unknowns)
    is_traced = bool(facts and facts.is_traceable)
    # Under another kernel, such as gVisor's, only the flags name the mounts.
    is_named = bool(run and run.is_default_engine and _engine_is_local())
    if not (is_traced or is_named):
        unknowns.append(Unknown(FROM_MOUNTS, "The sandbox's mounts cannot be traced to this host."))
    if not run:
        if facts and facts.is_container:
            unknowns.append(Unknown(("blast-radius.privileges", *SEARCHED), _HIDDEN_FLAGS))
        return replace(inside, unknowns=tuple(unknowns))
    asked = _as_compose(run)
    traced = {each.target for each in inside.trees}
    named = [each for each in asked.trees if each.target not in traced and (is_traced or is_named)]
    workload = replace(
        asked,
        trees=(*inside.trees, *named),
        texts=(*asked.texts, *inside.texts),
        grants=(*asked.grants, *inside.grants),
        unknowns=(*asked.unknowns, *unknowns),
    )
    return _with_its_image(workload, run)


def _engine_is_local() -> bool:
    host = os.environ.get("DOCKER_HOST") or "unix://"
    elsewhere = map(os.environ.get, ("DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION"))
    return host.startswith("unix://") and not any(elsewhere)


def _with_its_image(workload: Workload, run: Run) -> Workload:
    # Another engine may have another image of the same name.
    is_reached = run.engine == "docker" or run.engine in os.environ.get("DOCKER_HOST", "")
    if run.image and run.is_default_engine and is_reached:
        return with_image(workload, run.image, Place(), [each.name for each in workload.texts])
    cause = "The image was not searched. Set DOCKER_HOST to the socket of the engine that has it."
    cause = cause if run.image else "The image was not searched: it is unclear which word names it."
    return replace(workload, unknowns=(*workload.unknowns, Unknown(SEARCHED, cause)))


def _as_compose(run: Run) -> Workload:
    """What Compose's reader makes of the flags, with each flag in the place of its line."""
    flags = ["the prefix", *(flag for flag, _ in run.documents)]
    documents = [{"services": {SERVICE: {"image": run.image or "unknown", "network_mode": "none"}}}]
    lines = (f"--- {json.dumps(e)}\n" for e in (*documents, *(each for _, each in run.documents)))
    unknowns = [
        Unknown(PROPERTIES, f"This version of tightbox does not know what {flag} does here.")
        for flag in run.unknown
    ]
    # In memory, since a flag may hold a secret.
    with open(memfd_create("flags"), "w") as memory:
        print("".join(lines).replace("$", "$$"), file=memory, flush=True)
        file = Path(f"/proc/self/fd/{memory.fileno()}")

        def by_flag(text: str) -> str:
            text = re.sub(rf"{re.escape(str(file))}:(\d+)", lambda at: flags[int(at[1]) - 1], text)
            return text.replace(SERVICE, "the sandbox")

        try:
            project = load_project([file], os.environ, with_override=False)
            read = read_service(Service(project, SERVICE))
        except TaskError as error:
            return Workload(unknowns=(*unknowns, Unknown(PROPERTIES, by_flag(str(error)))))
    unknowns += (replace(each, cause=by_flag(each.cause)) for each in read.unknowns)
    return Workload(
        trees=tuple(replace(e, subject=_own(e.subject), place=Place()) for e in read.trees),
        texts=tuple(replace(e, subject=_own(e.subject), place=Place()) for e in read.texts),
        grants=tuple(_grants(read, flags)),
        listed=read.listed - {Given.ROUTE},
        unknowns=tuple(unknowns),
        tier=read.tier,
        image=run.image,
        limits=read.limits,
    )


def _own(subject: str) -> str:
    return subject.removeprefix(f"{SERVICE}:")


def _grants(read: Workload, flags: Sequence[str]) -> Iterator[Grant]:
    for each in read.grants:
        subject, flag = _own(each.subject), flags[(each.place.line or 1) - 1]
        remedy = f"remove that {flag} from the prefix"
        if each.kind is Given.NO_LIMIT and subject in _LIMIT_FLAGS:
            remedy = f"give the prefix {_LIMIT_FLAGS[subject]}, with a value above zero"
        yield replace(each, remedy=remedy, subject=subject, place=Place())
