"""Fetches the URL of an ADD from inside a sandbox that has no files, and so through the proxy.

It runs in a child of PID 1, which can import nothing. So all that it needs is loaded here.
"""

import ctypes
import encodings.idna  # noqa: F401
import hashlib
import os
import ssl
import urllib.request
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http.client import HTTPException, IncompleteRead
from urllib.parse import unquote_to_bytes, urlsplit

from tightbox.sandboxes.init.command import Transfer
from tightbox.sandboxes.layers.layer import CHUNK

# Before version 2.34, glibc loads its resolver when it is first used.
with suppress(OSError):
    ctypes.CDLL("libnss_dns.so.2")

_SILENT_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Fetch(Transfer):
    url: str = ""
    checksum: str = ""
    authority_pem: str = ""

    def run(self) -> None:
        try:
            self._fetch()
        except (HTTPException, OSError, ValueError) as error:
            os.write(2, f"{error}\n".encode(errors="replace"))
            os._exit(1)

    def _fetch(self) -> None:
        hashed = hashlib.new(self.checksum.partition(":")[0] or "sha256")
        with (
            self._opener().open(self._request(), timeout=_SILENT_SECONDS) as response,
            open(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file,
        ):
            while chunk := response.read(CHUNK):
                hashed.update(chunk)
                file.write(chunk)
            if response.length:
                raise IncompleteRead(b"", response.length)
        if self.checksum not in ("", found := f"{hashed.name}:{hashed.hexdigest()}"):
            raise ValueError(f"Its checksum is {found}, and not {self.checksum}.")
        seconds = 0.0
        with suppress(ValueError):
            seconds = parsedate_to_datetime(response.headers["Last-Modified"]).timestamp()
        os.utime(self.path, (seconds, seconds))

    def _request(self) -> urllib.request.Request:
        parts = urlsplit(self.url)
        login, _, host = parts.netloc.rpartition("@")
        request = urllib.request.Request(parts._replace(netloc=host).geturl())
        request.add_header("User-Agent", "tightbox")
        if login:
            secret = b64encode(unquote_to_bytes(login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {secret}")
        return request

    def _opener(self) -> urllib.request.OpenerDirector:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.authority_pem)
        opener = urllib.request.OpenerDirector()
        for handler in (
            urllib.request.HTTPHandler(),
            urllib.request.HTTPSHandler(context=context),
            urllib.request.HTTPRedirectHandler(),
            urllib.request.HTTPErrorProcessor(),
            urllib.request.HTTPDefaultErrorHandler(),
            urllib.request.UnknownHandler(),
        ):
            opener.add_handler(handler)
        return opener
