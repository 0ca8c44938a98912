"""These are tightbox's own failures, kept apart from the exit code of a command."""


class SandboxError(Exception):
    """The sandbox could not be made or kept. The text gives the cause and the way out."""


class CommandError(Exception):
    """The sandbox is sound, but the command could not be started in it."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class TrialEnded(SandboxError):
    """The trial is over, so its sandbox takes no more work."""


class NotAdmitted(SandboxError):
    """A ceiling, a certificate or a pre-flight refuses the task, so no trial of it can start."""


class SetupError(SandboxError):
    """The task's `setup` or one of its services failed."""


class NotBuilt(SetupError):
    """A step of the task's build has still to run."""


class SnapshotError(SandboxError):
    """A snapshot could not be made, found or used."""
