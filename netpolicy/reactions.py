"""What a task does about alarms, and when a run of events is an alarm of its own."""

from dataclasses import dataclass
from enum import StrEnum

from tightbox.netpolicy.severity import Severity

DEFAULT_HOLD = 3600.0


class Action(StrEnum):
    CUT = "cut"
    PAUSE = "pause"
    KILL = "kill"
    RESUME = "resume"
    """Undoes a cut and a pause. Only a person asks for it."""


class Pattern(StrEnum):
    HOST_SCAN = "host-scan"
    PORT_SCAN = "port-scan"
    DNS_DATA = "dns-data"
    LOOP = "loop"


@dataclass(frozen=True, slots=True)
class Response:
    """Acts at the `count`th alarm of `severity` or above or, with a `pattern`, of that pattern."""

    action: Action
    severity: Severity = Severity.HIGH
    count: int = 1
    pattern: Pattern | None = None
    hold: float = DEFAULT_HOLD  # Seconds that a pause lasts, before the trial is killed.
    label: str = ""
    line: int = 0

    def counts(self, severity: Severity, pattern: str | None) -> bool:
        if self.pattern:
            return pattern == self.pattern
        return severity is Severity.CRITICAL or severity is self.severity

    def describe_trigger(self) -> str:
        kind = self.pattern or self.severity
        return f"a {kind} alarm" if self.count == 1 else f"{self.count} {kind} alarms"


@dataclass(frozen=True, slots=True)
class Thresholds:
    """How much makes each pattern. None turns one off."""

    host_scan: int | None = 20  # Refused hosts.
    port_scan: int | None = 10  # Refused ports of one host.
    dns_data: int | None = 120  # Characters that look encoded, in names under one domain.
    loop: int | None = 200  # Identical requests.
