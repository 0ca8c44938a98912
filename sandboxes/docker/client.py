"""Connects to the Docker engine, says what it can enforce, and puts its failures plainly."""

from __future__ import annotations

import os
import re
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import docker
import urllib3
from docker.errors import APIError, DockerException, NotFound

from tightbox.evidence.folders import cache_folder
from tightbox.sandboxes.docker.reaper import LABEL, Owner, reclaim_orphans, remove_container
from tightbox.sandboxes.errors import SandboxError

DEFAULT_ADDRESS = "unix:///var/run/docker.sock"

WATCHED = "watcher"

# The engine's own driver, and the containerd store's.
_OVERLAYS = ("overlay2", "overlayfs")
_OLDEST_API = (1, 41)
_SECONDS_TO_ANSWER = 600
_MAX_CONNECTIONS = 64
_LIMITS = {"cpus": "CpuCfsQuota", "memory": "MemoryLimit", "processes": "PidsLimit"}

_lock = threading.Lock()
_clients: dict[object, DockerClient] = {}


class DockerClient:
    """A connection to one engine. Its methods block."""

    def __init__(self, address: str) -> None:
        _check_socket(address)
        self.address = address
        with failing_as(f"{address} does not answer as a Docker engine"):
            self.api = docker.APIClient(
                address, "auto", _SECONDS_TO_ANSWER, max_pool_size=_MAX_CONNECTIONS
            )
            self.info: Mapping[str, Any] = self.api.info()
            self._check_kind()
            reclaim_orphans(self.api, address)
            self.owner = Owner(address)

    @property
    def version(self) -> str:
        return str(self.info["ServerVersion"])

    @property
    def mechanisms(self) -> dict[str, str]:
        """What enforces each limit that the engine can."""
        limits = [name for name, feature in _LIMITS.items() if self.info.get(feature)]
        disk = {"disk": WATCHED} if self.info.get("Driver") in _OVERLAYS else {}
        return dict.fromkeys([*limits, "pause"], "docker") | disk

    def require_runtime(self, name: str) -> None:
        if name not in self.info["Runtimes"]:
            raise SandboxError(
                f"The Docker engine has no runtime named {name}. Install it, add it to "
                '"runtimes" in /etc/docker/daemon.json, and restart the engine.'
            )

    def find_image(self, name: str) -> dict[str, Any] | None:
        with failing_as(f"The image {name} could not be looked up"):
            try:
                return dict(self.api.inspect_image(unambiguous(name)))
            except NotFound:
                return None

    def create(self, settings: Mapping[str, Any]) -> str:
        """A container that ends with this program. Returns its id."""
        labelled = {**settings, "Labels": {LABEL: self.owner.name}}
        return str(self.api.create_container_from_config(labelled)["Id"])

    def commit(self, container: str, repository: str, tag: str) -> str:
        """Returns the image's id. A container that someone else makes from it is not ours."""
        return str(self.api.commit(container, repository, tag, conf={"Labels": {LABEL: ""}})["Id"])

    def remove(self, container: str) -> None:
        remove_container(self.api, container)

    @contextmanager
    def idle_container(self, image: str, **more: object) -> Iterator[str]:
        """One that is never started, to reach an image's files or to own volumes."""
        host = {"NetworkMode": "none", **more}
        container = self.create({"Image": image, "Cmd": ["none"], "HostConfig": host})
        try:
            yield container
        finally:
            self.remove(container)

    def _check_kind(self) -> None:
        if tuple(map(int, self.api.api_version.split("."))) < _OLDEST_API:
            raise SandboxError(f"Docker {self.version} is too old. Install 20.10 or newer.")
        options = " ".join(self.info.get("SecurityOptions") or ())
        if "name=rootless" in options or "name=userns" in options:
            raise SandboxError(
                "The Docker engine is rootless or remaps users, which tightbox does not support. "
                "Point DOCKER_HOST at an ordinary engine, or use the native backend."
            )


def connect() -> DockerClient:
    """The engine that `DOCKER_HOST` names. A program has one client for it."""
    address = os.environ.get("DOCKER_HOST") or DEFAULT_ADDRESS
    key = address, cache_folder()
    with _lock:
        if key not in _clients:
            _clients[key] = DockerClient(address)
        return _clients[key]


def answering_engine() -> DockerClient | None:
    """For what can do without one."""
    try:
        return connect()
    except SandboxError:
        return None


def unambiguous(image: str) -> str:
    """The engine would take a name such as `db` for any image whose id happens to start so."""
    return f"{image}:latest" if re.fullmatch("[0-9a-f]{1,11}", image) else image


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Turn any failure of the engine into a `SandboxError` that begins with `what`."""
    try:
        yield
    except APIError as error:
        raise SandboxError(f"{what}: {error.explanation or error}") from error
    except (DockerException, OSError, urllib3.exceptions.HTTPError) as error:
        raise SandboxError(f"{what}: {error}") from error


def _check_socket(address: str) -> None:
    if not address.startswith("unix://"):
        raise SandboxError(
            "DOCKER_HOST is not a unix:// address. The gateway needs an engine on this machine."
        )
    path = address.removeprefix("unix://")
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.connect(path)
    except PermissionError:
        raise SandboxError(
            f"You may not use the Docker engine at {path}. Join the group that owns that socket "
            "(usually docker), and log in again."
        ) from None
    except OSError:
        raise SandboxError(
            f"No Docker engine is running at {path}. Start one, or set DOCKER_HOST to its socket."
        ) from None


def _forget_in_fork() -> None:
    global _lock
    for client in _clients.values():
        client.owner.disown()
    _clients.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget_in_fork)
