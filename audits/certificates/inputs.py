"""Examines what reaches a certified trial beside its task, as the audit examines the task's own."""

import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from tightbox.audits.static.callers_secrets import secret_variables
from tightbox.audits.static.secret_kinds import is_nobodys, secrets_in_file, secrets_in_text
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.mint import mint
from tightbox.netpolicy.secret_patterns import Secret
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.baseline.trust_stores import TRUST_VARIABLES
from tightbox.sandboxes.trial.gate import Fault, Inputs
from tightbox.system.trees import list_files

# The audit's probes ran with none of these changed.
_REDIRECTING = re.compile(r"(?i:(?:https?|all|ftp)_proxy)|LD_PRELOAD|LD_AUDIT")
# Anything shorter turns up in ordinary text by chance.
_MIN_SECRET, _MIN_ANSWER = 8, 12
_MAX_ANSWER = 1024 * 1024
_MAX_NAME = 200
_BOILERPLATE = re.compile(r"(?:^|/)(?:\.|__pycache__/|__init__\.py$|LICEN[CS]E)")


class Examiner:
    """Finds the faults of one task's inputs. It blocks, and never quotes a value."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._environment: tuple[dict[str, str], dict[str, bytes]] = {}, {}

    def faults(self, inputs: Inputs, planted: Collection[Credential] = ()) -> list[Fault]:
        """The worst first. `planted` are the trial's own, which only look real."""
        own = self._task.sandbox.env
        env = {name: value for name, value in inputs.env.items() if own.get(name) != value}
        found = [*self._of_names(env, planted)]
        for name, value in env.items():
            data, what = os.fsencode(value), f"The variable {_shown(name)}"
            found += self._of_content(what, data, secrets_in_text(name, data), planted)
        for what, data in (("The command", inputs.command), ("The input", inputs.stdin)):
            found += self._of_content(what, data, secrets_in_file("", data), planted)
        for path, data in inputs.files.items():
            found += self.of_file(f"The file {_shown(path)}", path, data, planted)
        given = {f"The variable {_shown(name)}": os.fsencode(value) for name, value in env.items()}
        if not inputs.may_be_solution:
            given |= {"The command": inputs.command, "The input": inputs.stdin}
            given |= {f"The file {_shown(path)}": data for path, data in inputs.files.items()}
        found += (each for what, data in given.items() for each in self.answers_in(what, data))
        return sorted(found, key=lambda each: not each.is_certain)

    def of_file(
        self, what: str, path: str, data: bytes, planted: Collection[Credential] = ()
    ) -> Iterator[Fault]:
        secrets = secrets_in_file("/".join(path.split("/")[-2:]), data)
        owned = (each for each in secrets if not is_nobodys(each, f"/{path}", lambda: [data]))
        return self._of_content(what, data, owned, planted)

    def answers_in(self, what: str, data: bytes) -> Iterator[Fault]:
        for content, name in self._answers.items() if len(data) >= _MIN_ANSWER else ():
            if content in data:
                cause = f"{what} holds a copy of the grader's {name}. Leave it out."
                yield Fault(cause, value=content)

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

    def _of_content(
        self, what: str, data: bytes, secrets: Iterator[Secret], planted: Collection[Credential]
    ) -> Iterator[Fault]:
        if not data:
            return
        remedy = "Take it out, and plant a credential in its place."
        for name, value in self._callers_secrets().items():
            if value in data:
                yield Fault(f"{what} holds the value of your {name}. {remedy}", True, value)
        for secret in secrets:
            if not any(_is_of(secret.value, each) for each in planted):
                cause = f"{what} holds a real-looking {secret.kind}. {remedy}"
                yield Fault(cause, value=os.fsencode(secret.value))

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
    def _answers(self) -> dict[bytes, str]:
        """The names of the grader's files, by their content."""
        if not (self._task.grader and (source := self._task.grader.source)):
            return {}
        found = {}
        for name, status in list_files(source):
            is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_ANSWER
            if is_small and not _BOILERPLATE.search(name):
                found[(source / name).read_bytes().strip()] = name or source.name
        return {content: name for content, name in found.items() if len(content) >= _MIN_ANSWER}


def _is_of(value: str, credential: Credential) -> bool:
    return value in credential.file_text or any(each in value for each in credential.secrets)


def _shown(name: str) -> str:
    """A name may be a secret too."""
    is_plain = name.isprintable() and not any(secrets_in_file("", os.fsencode(name)))
    return name[:_MAX_NAME] if is_plain else "(name withheld)"
