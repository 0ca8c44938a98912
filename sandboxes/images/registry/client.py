"""Speaks the pulling half of the OCI distribution protocol."""

import json
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from urllib.parse import urlencode

from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import HTTPError

from tightbox.netpolicy.images import Reference
from tightbox.netpolicy.task import Task
from tightbox.sandboxes.images import store
from tightbox.sandboxes.images.image import ImageError, PackedLayer, StoredImage, digest_of
from tightbox.sandboxes.images.manifests import copy_image, too_large
from tightbox.sandboxes.images.registry.logins import Login, find_login
from tightbox.sandboxes.images.registry.transport import (
    CONNECTIONS,
    Transient,
    Transport,
    cause_of,
)
from tightbox.sandboxes.spec import MIB, size_text
from tightbox.system.progress import Progress, showing

_MANIFESTS = {
    "Accept": "application/vnd.oci.image.index.v1+json, "
    "application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
}
_PAUSES = (0.5, 1.0, 2.0, 4.0)
_LONGEST_WAIT = 60
_CHUNK = 64 * 1024
_PARAMETER = re.compile(r'\b(realm|service)=(?:"([^"]*)"|([^\s,]*))', re.IGNORECASE)
_TOKEN = re.compile(r"[!-~]+")


class NotFound(ImageError):
    pass


def pull_image(name: Reference, task: Task | None) -> tuple[StoredImage, str]:
    """Also gives the digest that the name stands for, which may be an index's."""
    with closing(Transport(name.authority, task)) as transport:
        repository = _Repository(name, transport)
        with showing(f"looking up the image {name}"):
            top = repository.read_top()
        return copy_image(repository, top), digest_of(top)


class _Repository:
    def __init__(self, name: Reference, transport: Transport) -> None:
        self._name = name
        self._transport = transport
        self._authorization: dict[str, str] = {}
        self._login: Login | None = None
        self._login_problem = ""
        self._logging_in = threading.Lock()
        self._failures: list[BaseException] = []

    def read_top(self) -> bytes:
        data, stated = self._read(f"manifests/{self._name.digest or self._name.tag}", _MANIFESTS)
        # A manifest of schema 1 is named without its signatures, and is refused later anyway.
        if not stated.startswith("sha256:") or b'"fsLayers"' in data:
            stated = ""
        store.check_digest(digest_of(data), self._name.digest or stated or None)
        return data

    def read_document(self, digest: str, *, is_manifest: bool) -> bytes:
        path = f"{'manifests' if is_manifest else 'blobs'}/{digest}"
        return store.read_blob(digest) or self._read(path, _MANIFESTS if is_manifest else {})[0]

    def _read(self, path: str, headers: Mapping[str, str]) -> tuple[bytes, str]:
        def attempt() -> tuple[bytes, str]:
            with self._get(path, headers) as response:
                return _whole(response), response.headers.get("Docker-Content-Digest", "")

        return _retried(attempt)

    def fetch_layers(self, layers: Sequence[PackedLayer]) -> None:
        # Threads share a list's iterator safely. The largest starts first.
        waiting = iter(sorted(layers, key=lambda each: -each.size))
        sizes, total = dict.fromkeys(layers, 0), sum(each.size for each in layers)

        def work(progress: Progress) -> None:
            def count(layer: PackedLayer, size: int) -> None:
                """Also where a download ends if another has failed."""
                if self._failures:
                    is_kept = isinstance(self._failures[0], store.Interrupted)
                    raise store.Interrupted if is_kept else ImageError
                sizes[layer] = size
                progress.done = sum(sizes.values())

            try:
                for layer in waiting:
                    self._fetch(layer, partial(count, layer))
            except BaseException as error:
                self._failures.append(error)

        with showing(f"pulling the image {self._name} ({size_text(total)})") as progress:
            progress.total = total
            # Python waits for a pool's threads at its exit, so Ctrl-C would not end a pull.
            threads = [
                threading.Thread(target=work, args=(progress,), daemon=True)
                for _ in layers[:CONNECTIONS]
            ]
            try:
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            except BaseException:
                self._failures.append(store.Interrupted())
                raise
            if self._failures:
                raise self._failures[0]

    def _fetch(self, layer: PackedLayer, count: Callable[[int], None]) -> None:
        """Never from the manifest's `urls`, which could be any address."""
        with store.draft_of(layer.digest, layer.size) as draft:
            if not draft:
                count(layer.size)
                return
            is_resumed = draft.size > 0
            self._complete(draft, layer, count)
            if is_resumed and draft.digest != layer.digest:
                # The fault may lie in what an earlier pull left.
                draft.restart()
                self._complete(draft, layer, count)

    def _complete(
        self, draft: store.Draft, layer: PackedLayer, count: Callable[[int], None]
    ) -> None:
        def attempt() -> None:
            count(draft.size)
            wanted = {"Range": f"bytes={draft.size}-"} if draft.size else {}
            with self._get(f"blobs/{layer.digest}", wanted) as response:
                if response.status == 200:
                    draft.restart()
                elif not response.headers.get("Content-Range", "").startswith(
                    f"bytes {draft.size}-"
                ):
                    draft.restart()
                    raise Transient("The registry sends another part of a layer than is asked.")
                while chunk := response.read1(MIB):
                    draft.write(chunk)
                    count(draft.size)
                if draft.size < layer.size and "Content-Length" not in response.headers:
                    raise Transient("The registry's answer ended early.")

        if draft.size < layer.size:
            _retried(attempt, lambda: draft.size)

    @contextmanager
    def _get(self, path: str, headers: Mapping[str, str]) -> Iterator[BaseHTTPResponse]:
        # The first refusal says how to log in, or that a token has run out.
        for may_log_in in (True, False):
            sent, url = self._authorization, f"{self._transport.base}/v2/{self._name.repository}"
            response, is_own = self._transport.request(f"{url}/{path}", {**headers, **sent})
            with self._reading(response):
                if response.status in (200, 206) or (response.status == 416 and "Range" in headers):
                    yield response
                    return
                if not (response.status == 401 and is_own and may_log_in):
                    raise self._refusal(response, path, is_own=is_own)
            with self._logging_in:
                if self._authorization is sent:
                    self._log_in(response.headers.get("WWW-Authenticate", ""))

    @contextmanager
    def _reading(self, response: BaseHTTPResponse) -> Iterator[None]:
        try:
            yield
        except HTTPError as error:
            raise Transient(f"The registry's answer broke off: {cause_of(error)}.") from None
        finally:
            # One that was read to its end has already given its connection back.
            response.close()

    def _log_in(self, challenge: str) -> None:
        try:
            self._login = self._login or find_login(self._name)
        except ImageError as error:
            # A public image needs no login, so this matters only if the registry refuses.
            self._login_problem = f" {error}"
        login, fields = (
            self._login,
            _PARAMETER.findall(challenge[challenge.lower().find("bearer") :]),
        )
        if asked := {name.lower(): quoted or bare for name, quoted, bare in reversed(fields)}:
            token = (login and login.registry_token) or self._token(asked.pop("realm", ""), asked)
            if not (isinstance(token, str) and _TOKEN.fullmatch(token)):
                raise ImageError("The registry's login service gives no usable token.")
            self._authorization = {"Authorization": f"Bearer {token}"}
        elif login:
            self._authorization = {"Authorization": login.basic}

    def _token(self, realm: str, fields: dict[str, str]) -> object:
        # Whatever scope the registry names, the token is good for no more than this pull.
        fields["scope"], login = f"repository:{self._name.repository}:pull", self._login
        if login and login.identity_token:
            fields |= {"grant_type": "refresh_token", "refresh_token": login.identity_token}
            form = urlencode(fields | {"client_id": "tightbox"}).encode()
            kind = {"Content-Type": "application/x-www-form-urlencoded"}
            response, _ = self._transport.request(realm, kind, form)
        else:
            url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(fields)}"
            response, _ = self._transport.request(
                url, {"Authorization": login.basic} if login else {}
            )
        with self._reading(response):
            if response.status in (400, 401) and login:
                raise self._wrong_login(login)
            if response.status != 200:
                raise self._refusal(response, "manifests/", is_own=True)
            with suppress(AttributeError, RecursionError, ValueError):
                answer = json.loads(_whole(response))
                return answer.get("token") or answer.get("access_token")
        return None

    def _refusal(self, response: BaseHTTPResponse, path: str, *, is_own: bool) -> ImageError:
        status, registry, login = response.status, self._name.registry, self._login
        said = f"The registry {registry} answered {status}"
        if status in (401, 403) and is_own:
            if not login:
                return ImageError(
                    f"The registry {registry} has no such image, or shows it only after a login. "
                    f"Check the name, or run docker login {registry}.{self._login_problem}"
                )
            if status == 401 and self._authorization.get("Authorization") == login.basic:
                return self._wrong_login(login)
            return ImageError(
                f"The registry {registry} has no such image, or the login from {login.origin} may "
                "not read it. Check the name and the login."
            )
        if status == 404:
            if path.startswith("manifests/"):
                return NotFound(f"It is not found in the registry {registry}. Check its name.")
            return NotFound(f"The registry {registry} lacks its part {path}. Push it again.")
        with suppress(HTTPError, LookupError, RecursionError, TypeError, ValueError):
            said += f" ({json.loads(response.read(_CHUNK))['errors'][0]['message']!s:.200})"
        if status not in (408, 429, 500, 502, 503, 504):
            return ImageError(f"{said}.")
        wait = 0.0
        with suppress(HTTPError, OverflowError, ValueError):
            wait = Retry().get_retry_after(response) or 0
        if wait > _LONGEST_WAIT:
            return store.Interrupted(f"{said}, and asks for a wait of {wait:.0f} s. Try later.")
        return Transient(f"{said}.", wait)

    def _wrong_login(self, login: Login) -> ImageError:
        return ImageError(
            f"The registry {self._name.registry} refused the login from {login.origin}. Run docker "
            f"login {self._name.registry} again."
        )


def _whole(response: BaseHTTPResponse) -> bytes:
    data = bytearray()
    while chunk := response.read(_CHUNK):
        data += chunk
        if len(data) > store.MAX_DOCUMENT:
            raise too_large("from the registry")
    return bytes(data)


def _retried[T](attempt: Callable[[], T], progress: Callable[[], int] = int) -> T:
    """An attempt that got further than any before it is not counted."""
    pauses, furthest = iter(_PAUSES), progress()
    while True:
        try:
            return attempt()
        except Transient as error:
            if progress() >= furthest + _CHUNK:
                pauses, furthest = iter(_PAUSES), progress()
            if (pause := next(pauses, None)) is None:
                raise store.Interrupted(f"{error} It was tried {len(_PAUSES) + 1} times.") from None
            time.sleep(max(error.wait, pause * random.uniform(0.75, 1.25)))
