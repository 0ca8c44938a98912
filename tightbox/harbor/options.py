"""What `--ek` takes."""

import os
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Literal

from harbor.environments.options import EnvironmentOptions
from pydantic import Field

from tightbox.audits.static.rules import open_network
from tightbox.harbor.operator_file import OperatorFile, load_operator_file, no_operator_file
from tightbox.netpolicy.ceiling import Waiver
from tightbox.netpolicy.errors import TaskError
from tightbox.netpolicy.taskfile.ceiling import load_under
from tightbox.netpolicy.taskfile.nodes import Source, node_of
from tightbox.netpolicy.taskfile.scalars import read_authorities

OPEN_HOSTS = "egress.open-hosts"


class TightboxOptions(EnvironmentOptions):
    task: Path | None = Field(None, description="A task file, with the rules for public tasks.")
    network: Literal["open"] | None = Field(None, description="Public tasks reach any public host.")
    policy: Path | None = Field(None, description="A ceiling.")
    require: str | None = Field(None, description="The properties that the pre-flight checks.")

    def operator_file(self, stand_in: Path) -> OperatorFile:
        """With the other options applied, and under the ceilings. Raises `TaskError`."""
        file = (
            load_operator_file(self.task.expanduser()) if self.task else no_operator_file(stand_in)
        )
        task = file.task
        if self.network:
            policy = task.policy.with_rules(task.policy.allow, task.policy.deny)
            policy.open = True
            task = replace(task, policy=policy)
            waivers = (
                Waiver(f"{OPEN_HOSTS}:{each.subject}", "--ek network=open", "operator", date.max)
                for each in open_network(task)
            )
            task = replace(task, waivers=(*task.waivers, *waivers))
        task = load_under(task, self.policy and self.policy.expanduser())
        if not (task.extra_ca or task.ceiling):
            task = replace(task, extra_ca=_callers_authorities())
        return replace(file, task=task)


def _callers_authorities() -> str | None:
    """Harbor's own requests and pulls trust them, and a job may have no task file to name them."""
    with suppress(KeyError, TaskError):
        return read_authorities(node_of(os.environ["SSL_CERT_FILE"], Source(Path.cwd()), ""))
    return None
