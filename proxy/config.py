"""What a parser needs to know to serve one trial. The supervisor sends it as a pickle."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from tightbox.evidence.log import Position
from tightbox.netpolicy.credentials import Credential
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.reactions import Response, Thresholds
from tightbox.netpolicy.site import UpstreamProxy
from tightbox.proxy.broker.config import BrokerConfig
from tightbox.proxy.confinement import Confinement
from tightbox.proxy.mocks.handler_process import programs_of
from tightbox.system.sealed import SealedFile


@dataclass(frozen=True, slots=True)
class Route:
    """How real servers are reached."""

    extra_ca: str | None = None
    proxy: UpstreamProxy | None = None
    proxy_login: str | None = field(default=None, repr=False)
    """user:password"""


@dataclass(frozen=True, slots=True)
class ProxyConfig:
    trial: str
    position: Position
    """Where the log ends as the broker takes it over."""
    policy: Policy
    credentials: tuple[Credential, ...]
    real_values: Mapping[str, str] = field(repr=False)
    """By the name of the credential that stands in for each."""
    authority: bytes = field(repr=False)
    """The trial's CA certificate and key, as PEM."""
    route: Route
    patterns: Thresholds = field(default_factory=Thresholds)
    responses: tuple[Response, ...] = ()
    seed: int | None = None
    has_mock_files: bool = False
    """Whether two more fds follow its own: for the mocks' state, and for a recording."""
    is_recording: bool = False
    caveat: str = ""
    """What a refusal says after advising an edit of the rules."""
    lent: tuple[SealedFile, ...] = ()
    """The policy's files that the pickle leaves empty. Their fds come before the mocks' files."""

    @property
    def file_count(self) -> int:
        """How many fds come between its own and the listeners."""
        return len(self.lent) + 2 * self.has_mock_files

    def for_broker(self) -> BrokerConfig:
        # A parser can import nothing, so one that is to unpickle an audit's classes is made for it.
        modules = {type(self).__module__, type(self.policy).__module__}
        return BrokerConfig(
            self.trial,
            self.position,
            self.policy.destinations(),
            self.route.proxy,
            self.route.proxy_login,
            programs_of(self.policy.mocks),
            Confinement(tuple(sorted(modules - {__name__, Policy.__module__}))),
            needs_parser=self.has_mock_files or bool(self.responses),
        )

    def for_parser(self) -> Self:
        """A parser speaks to an upstream proxy only where that is given plain HTTP as it is."""
        if self.route.proxy and not self.route.proxy.resolves:
            return replace(self, route=replace(self.route, proxy_login=None))
        return self


@dataclass(frozen=True, slots=True)
class PolicyChange:
    """A new policy, less the mocks and the recording if those are the session's first."""

    policy: Policy
    keeps_answers: bool

    @classmethod
    def between(cls, first: Policy, new: Policy) -> Self:
        keeps = new.mocks is first.mocks and new.replay is first.replay
        return cls(new.with_answers_of(Policy()) if keeps else new, keeps)

    def applied_to(self, first: Policy) -> Policy:
        return self.policy.with_answers_of(first) if self.keeps_answers else self.policy
