"""Finds the user's login for a registry, where `docker login` and `podman login` keep it."""

import base64
import json
import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tightbox.netpolicy.images import Reference, registry_of
from tightbox.sandboxes.images.image import ImageError

# A helper may ask for a passphrase.
_HELPER_SECONDS = 120


@dataclass(frozen=True, slots=True)
class Login:
    origin: str
    """The file or the program that gave it."""
    user: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)
    """Exchanged for a token, in place of the password."""
    registry_token: str = field(default="", repr=False)
    """Sent as it is."""

    @property
    def basic(self) -> str:
        return f"Basic {base64.b64encode(f'{self.user}:{self.password}'.encode()).decode()}"


def login_files() -> list[Path]:
    """Those that exist, in the order in which they are asked."""
    home, get = os.path.expanduser("~"), os.environ.get
    places = [
        get("REGISTRY_AUTH_FILE"),
        f"{get('DOCKER_CONFIG') or f'{home}/.docker'}/config.json",
        get("XDG_RUNTIME_DIR") and f"{get('XDG_RUNTIME_DIR')}/containers/auth.json",
        f"{get('XDG_CONFIG_HOME') or f'{home}/.config'}/containers/auth.json",
    ]
    return [Path(each) for each in places if each and os.path.isfile(each)]


def find_login(image: Reference) -> Login | None:
    for path in login_files():
        try:
            if login := _in_settings(json.loads(path.read_bytes().strip() or "{}"), path, image):
                return login
        except OSError as error:
            raise ImageError(f"{path} cannot be read: {error.strerror}.") from None
        except (AttributeError, TypeError, ValueError):
            # The parser's own words could quote a password.
            raise ImageError(f"{path} is not a valid file of logins.") from None
    return None


def _in_settings(settings: Any, path: Path, image: Reference) -> Login | None:
    helpers = {registry_of(key): name for key, name in (settings.get("credHelpers") or {}).items()}
    helper = helpers.get(image.registry, settings.get("credsStore"))
    if helper and (login := _from_helper(helper, image)):
        return login
    entries = settings.get("auths") or {}
    # podman's keys may name a part of a registry, and the longest that fits counts.
    whole = f"{image.registry}/{image.repository}/"
    keys = sorted((key for key in entries if whole.startswith(f"{key}/")), key=len, reverse=True)
    keys += [key for key in entries if registry_of(key) == image.registry]
    for entry in (entries[key] for key in keys):
        user, password = entry.get("username", ""), entry.get("password", "")
        if entry.get("auth"):
            user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
        tokens = entry.get("identitytoken", ""), entry.get("registrytoken", "")
        if password or any(tokens):
            return Login(str(path), user, password, *tokens)
    return None


def _from_helper(name: str, image: Reference) -> Login | None:
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(name)
    program = f"docker-credential-{name}"
    try:
        done = subprocess.run(
            [program, "get"],
            input=image.login_key.encode(),
            capture_output=True,
            timeout=_HELPER_SECONDS,
            check=False,
        )
        if done.returncode == 0:
            answer = json.loads(done.stdout)
            user, secret = answer["Username"], answer["Secret"]
            if user == "<token>":
                return Login(program, identity_token=secret)
            return Login(program, user, secret) if secret else None
    except OSError as error:
        raise ImageError(f"The helper {program} cannot be run: {error.strerror}.") from None
    except (subprocess.TimeoutExpired, LookupError, TypeError, ValueError):
        raise ImageError(f"The helper {program} gave no usable answer.") from None
    if b"credentials not found" in done.stdout + done.stderr:
        return None
    words = (done.stderr or done.stdout).decode(errors="replace").strip()
    raise ImageError(f"The helper {program} failed: {words[:200]}.")
