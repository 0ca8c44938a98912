"""What all the attempts in one lab share: a supervisor, a resolver, a CA and a scratch folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tightbox.audits.lab.namespace import address_of
from tightbox.audits.lab.witnesses import ResolverWitness
from tightbox.proxy.ca import Authority
from tightbox.sandboxes.supervisor import Supervisor

MADE_UP_VARIABLE = "DEPLOY_SECRET"


@dataclass(frozen=True, slots=True)
class LabResources:
    supervisor: Supervisor
    resolver: ResolverWitness
    authority: Authority
    """Signs the witnesses' certificates."""
    scratch: Path
    made_up_secret: str
    """In the environment of the process that runs the trials, as a caller's secret would be."""


@contextmanager
def open_lab_resources(scratch: Path) -> Iterator[LabResources]:
    os.environ[MADE_UP_VARIABLE] = secret = os.urandom(16).hex()
    # Every name, the task's allowed hosts included, leads to a witness.
    with Supervisor() as supervisor, ResolverWitness(lambda name: [address_of(name)]) as resolver:
        yield LabResources(supervisor, resolver, Authority.create(), scratch, secret)
