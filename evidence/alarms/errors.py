"""The reasons why a sink cannot be used. No message holds a URL or a secret."""

import ssl

from tightbox.evidence.errors import EvidenceError


class SinkError(EvidenceError):
    """The sink is set up wrongly, or did not take a message."""


class MessageRefused(SinkError):
    """The sink is up, and objects to this one message. Others may still get through."""


class SendFailed(SinkError):
    """No cause is known: the sink is down, or objects to this message as a mail filter may."""


def cause_of(error: BaseException) -> str:
    """An exception's own text may quote the URL, so only fixed words are taken from it."""
    if isinstance(error, SinkError):
        return str(error)
    if isinstance(inner := getattr(error, "reason", None), OSError):
        return cause_of(inner)
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate was not accepted. For a private authority, set extra_ca"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'reason', None) or type(error).__name__})"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return (error.strerror if isinstance(error, OSError) else None) or type(error).__name__
