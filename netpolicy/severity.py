"""How serious an event is. The two highest levels are alarms."""

from enum import StrEnum


class Severity(StrEnum):
    INFO = "info"
    NOTICE = "notice"
    HIGH = "high"
    CRITICAL = "critical"

    @property
    def is_alarm(self) -> bool:
        return self in (Severity.HIGH, Severity.CRITICAL)
