"""Examines what reaches a certified trial beside its task, as the audit examines the task's own.

Only what the harness gives counts. An agent may make up a secret, or work out the answer.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from tightbox.audits.static.callers_secrets import secret_variables
from tightbox.audits.static.detectors.values import is_random
from tightbox.audits.static.grader import GraderFiles
from tightbox.audits.static.secret_kinds import is_nobodys, secrets_in_file, secrets_in_text
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.secret_patterns import Secret
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.trust_stores import TRUST_VARIABLES
from tightbox.sandboxes.trial.gate import Giver, Inputs

# The audit's probes ran with none of these changed.
_REDIRECTING = re.compile(r"(?i:(?:https?|all|ftp)_proxy)|LD_PRELOAD|LD_AUDIT")
# Anything shorter turns up in ordinary text by chance.
_MIN_SECRET = 8
_MAX_NAME = 200
_REMEDY = "Take it out, and plant a credential in its place."


@dataclass(frozen=True, slots=True)
class Fault:
    """Why a certificate does not cover an input."""

    cause: str
    value: bytes = field(default=b"", repr=False)
    """The secret or the answer, if it is one."""
    is_callers: bool = False
    """A secret of the caller's, which never goes in."""
    may_be_agents: bool = False
    """It is then never refused, since a refusal would cost the agent its score."""


class Examiner:
    """Finds the faults of one task's inputs. It blocks, and never quotes a value."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._environment: tuple[dict[str, str], dict[str, bytes]] = {}, {}

    def faults(self, inputs: Inputs, planted: Collection[Credential] = ()) -> list[Fault]:
        """`planted` are the trial's own, which only look real."""
        own = self._task.sandbox.env
        env = {name: value for name, value in inputs.env.items() if own.get(name) != value}
        found = [*self._of_names(env, planted)]
        for name, value in env.items():
            data, what = os.fsencode(value), f"The variable {_shown(name)}"
            found += self._callers_in(what, data)
            found += self._of_content(what, data, secrets_in_text(name, data), planted)
        contents = [("The command", "", inputs.command), ("The input", "", inputs.stdin)]
        contents += (
            (f"The file {_shown(path)}", path, each) for path, each in inputs.files.items()
        )
        for what, path, data in (each for each in contents if each[2]):
            if inputs.giver is Giver.HARNESS:
                found += self.of_file(what, path, data, planted)
                continue
            # An agent could hit on a weak password such as `postgres`.
            found += self._callers_in(what, data, only_unguessable=True)
            if inputs.giver is Giver.EITHER:
                faults = self.of_file(what, path, data, planted)
                found += (replace(each, is_callers=False, may_be_agents=True) for each in faults)
        return found

    def of_file(
        self, what: str, path: str, data: bytes, planted: Collection[Credential] = ()
    ) -> Iterator[Fault]:
        secrets = secrets_in_file("/".join(path.split("/")[-2:]), data)
        owned = (e for e in secrets if not (path and is_nobodys(e, f"/{path}", lambda: [data])))
        yield from self._callers_in(what, data)
        yield from self._of_content(what, data, owned, planted)

    def _of_names(self, env: Mapping[str, str], planted: Collection[Credential]) -> Iterator[Fault]:
        as_planted = {each for credential in planted for each in credential.env.items()}
        for name, value in env.items():
            if name in self._planted_names and (name, value) not in as_planted:
                yield Fault(f"The variable {name} would replace a planted credential.")
            elif value != TRUST_VARIABLES.get(name, value) or (
                value and _REDIRECTING.fullmatch(name)
            ):
                yield Fault(
                    f"The variable {name} changes how programs load or reach the network, which "
                    "was not audited. Set it in sandbox.env, and audit the task again."
                )

    def _callers_in(
        self, what: str, data: bytes, *, only_unguessable: bool = False
    ) -> Iterator[Fault]:
        for name, value in self._callers_secrets().items():
            if value in data and not (only_unguessable and _is_guessable(name, value)):
                cause = f"{what} holds the value of your {name}. {_REMEDY}"
                yield Fault(cause, value, is_callers=True)

    def _of_content(
        self, what: str, data: bytes, secrets: Iterator[Secret], planted: Collection[Credential]
    ) -> Iterator[Fault]:
        for secret in secrets:
            if not any(_is_of(secret.value, each) for each in planted):
                cause = f"{what} holds a real-looking {secret.kind}. {_REMEDY}"
                yield Fault(cause, os.fsencode(secret.value))
        for name, content in self._answers.copies_in(data) if self._answers else ():
            yield Fault(f"{what} holds a copy of the grader's {name}. Leave it out.", content)

    def _callers_secrets(self) -> dict[str, bytes]:
        if (now := dict(os.environ)) != self._environment[0]:
            found = secret_variables(now, self._task).items()
            values = {name: os.fsencode(value.strip()) for name, value in found}
            self._environment = now, {n: v for n, v in values.items() if len(v) >= _MIN_SECRET}
        return self._environment[1]

    @cached_property
    def _planted_names(self) -> set[str]:
        return {name for spec in self._task.credentials if spec.env for name in mint(spec).env}

    @cached_property
    def _answers(self) -> GraderFiles | None:
        grader = self._task.grader
        return GraderFiles(grader.source) if grader and grader.source else None


def _is_guessable(name: str, value: bytes) -> bool:
    return not (is_random(os.fsdecode(value)) or any(secrets_in_text(name, value)))


def _is_of(value: str, credential: Credential) -> bool:
    return value in credential.file_text or any(each in value for each in credential.secrets)


def _shown(name: str) -> str:
    """A name may be a secret too."""
    is_plain = name.isprintable() and not any(secrets_in_file("", os.fsencode(name)))
    return name[:_MAX_NAME] if is_plain else "(name withheld)"
