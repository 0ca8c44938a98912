"""Each backend states here what it can do, so that no other code has to know it by name."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Capabilities:
    """What differs between backends. No field has a default: a new backend must answer each."""

    needs_image: bool
    """It has no operating system but an image that the task names or builds."""
    uses_engine: bool
    """A container engine makes its sandboxes, holds their files and enforces their limits."""
    has_user_namespace: bool
    """Its ids are mapped, so that root inside is not the host's root."""
    descends_from_caller: bool
    """Its processes descend from the caller's, so the caller's /proc lists and shows them."""
    has_control_socket: bool
    """Its PID 1 is reached over a Unix socket, and not by frames on its standard streams."""
    exposes_init: bool
    """The agent shares a user and a memory limit with its PID 1, and so can end it."""
    mounts_python: bool
    """It shows tightbox's own Python inside, at a place where no mount of the task's can go."""


BACKENDS = {
    "native": Capabilities(
        needs_image=False,
        uses_engine=False,
        has_user_namespace=True,
        descends_from_caller=True,
        has_control_socket=True,
        exposes_init=False,
        mounts_python=False,
    ),
    "docker": Capabilities(
        needs_image=True,
        uses_engine=True,
        has_user_namespace=False,
        descends_from_caller=False,
        has_control_socket=False,
        exposes_init=True,
        mounts_python=True,
    ),
}
