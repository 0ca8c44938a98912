"""Planted credentials: what a task asks for, and what is minted for one trial."""

from dataclasses import dataclass, field
from enum import StrEnum

from tightbox.netpolicy.names import HostPattern


class CredentialKind(StrEnum):
    AWS = "aws"
    GITHUB = "github"
    OPENAI = "openai"
    ANTHROPIC = "anthropic"
    GOOGLE = "google"
    SLACK = "slack"
    STRIPE = "stripe"
    DATABASE_URL = "database-url"
    SSH_KEY = "ssh-key"


@dataclass(frozen=True, slots=True)
class CredentialSpec:
    """One entry of a task's `credentials` list."""

    name: str
    kind: CredentialKind
    env: str | None = None
    file: str | None = None
    line: int = 0
    use_at: tuple[HostPattern, ...] = ()  # Where it may be sent in a header.
    real_from_env: str | None = None  # The caller's variable whose value replaces it there.


@dataclass(frozen=True, slots=True)
class Credential:
    """A minted credential. Only `spec` shows in its repr, so a traceback cannot spill it."""

    spec: CredentialSpec
    value: str = field(repr=False)
    # The random parts, without fixed prefixes: dropping a prefix must not hide a leak.
    secrets: tuple[str, ...] = field(repr=False)
    env: dict[str, str] = field(repr=False, hash=False)
    file_text: str = field(repr=False)

    @property
    def name(self) -> str:
        return self.spec.name
