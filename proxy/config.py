"""What a worker needs to know to police one trial."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tightbox.netpolicy.reactions import Response, Thresholds

if TYPE_CHECKING:
    from tightbox.evidence.log import LogWriter, Position
    from tightbox.netpolicy.credentials import Credential
    from tightbox.netpolicy.policy import Policy
    from tightbox.netpolicy.task import UpstreamProxy
    from tightbox.proxy.context import TrialContext
    from tightbox.proxy.recorder import EventListener
    from tightbox.proxy.scheduler import TimeSlice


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
    """Where the log ends as the worker takes it over."""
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
    """Whether two more descriptors follow the log's: for the mocks' state, and for a tape."""
    is_recording: bool = False

    def make_context(
        self, log: LogWriter, audience: EventListener, turns: TimeSlice
    ) -> TrialContext:
        """Runs in the worker."""
        from tightbox.proxy.context import TrialContext

        return TrialContext(self, log, audience, turns)
