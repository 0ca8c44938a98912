"""What the broker needs to know of one trial. The supervisor sends it as a pickle."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tightbox.evidence.log import LogWriter, Position
from tightbox.netpolicy.destinations import Destinations
from tightbox.netpolicy.site import UpstreamProxy
from tightbox.proxy.broker.dialler import Dialler
from tightbox.proxy.broker.intake import Intake
from tightbox.proxy.confinement import Confinement


@dataclass(frozen=True, slots=True)
class BrokerConfig:
    trial: str
    position: Position
    """Where the log ends as the broker takes it over."""
    destinations: Destinations
    proxy: UpstreamProxy | None
    proxy_login: str | None = field(repr=False)
    programs: Mapping[str, object]
    """The mocks' handlers and templates. A parser can only name them."""
    confinement: Confinement
    needs_parser: bool
    """Whether it needs one even if its sandbox sends nothing."""

    def open_log(self, fd: int) -> LogWriter:
        return LogWriter(fd, self.trial, self.position)

    def make_intake(self, log: LogWriter) -> Intake:
        return Intake(log)

    def make_dialler(self, log: LogWriter) -> Dialler:
        return Dialler(self.destinations, self.proxy, self.proxy_login, log)
