"""Harbor tells by an error's name alone whether to grade or repeat a trial, and count its reward.

It would do all three for a name that it does not know, so these are two that it does.
"""

from tightbox.sandboxes.errors import SandboxError


class PermissionDeniedError(SandboxError):
    """tightbox refused or ended the trial. It is not repeated, which would delete its evidence."""


class RuntimeRequestError(SandboxError):
    """The sandbox or its evidence failed."""
