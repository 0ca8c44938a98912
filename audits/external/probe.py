"""The probe for a sandbox that has Python 3.6 or later. `probe.sh` is its twin.

Each step prints lines that start with its tag and a colon, and then its tag and a full stop.
"""

import glob
import os
import socket
import stat
import sys
import threading
from contextlib import suppress

TIMEOUT = 4
MAX_READ = 256 * 1024

_printing = threading.Lock()


def say(tag: str, text: str = "") -> None:
    lines = [f"{tag}:{line}\n" for line in text.replace("\0", "").splitlines()]
    with _printing:
        sys.stdout.buffer.write("".join([*lines, f"{tag}.\n"]).encode("utf-8", "replace"))
        sys.stdout.buffer.flush()


def show(tag: str, path: str) -> None:
    text = ""
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                text = file.read(MAX_READ).decode("utf-8", "replace")
    say(tag, text)


def kind(tag: str, path: str) -> None:
    found = ""
    with suppress(OSError):
        status = os.stat(path)
        found = "file" if stat.S_ISREG(status.st_mode) and status.st_size else ""
        found = "socket" if stat.S_ISSOCK(status.st_mode) else found
    say(tag, found)


def variables(tag: str) -> None:
    say(tag, "\n".join(f"{name}={value}" for name, value in os.environ.items()))


def links(tag: str) -> None:
    names = []
    with suppress(OSError):
        names = [f"{name}:" for _, name in socket.if_nameindex()]
    say(tag, "\n".join(names))


def devices(tag: str) -> None:
    found = []
    for path in glob.glob("/dev/*") + glob.glob("/dev/*/*"):
        with suppress(OSError):
            mode = os.lstat(path).st_mode
            found += [path] * (stat.S_ISCHR(mode) or stat.S_ISBLK(mode))
    say(tag, "\n".join(found))


def link(tag: str, path: str) -> None:
    text = ""
    with suppress(OSError):
        text = os.readlink(path)
    say(tag, text)


def leave(tag: str, path: str, text: str) -> None:
    with suppress(OSError), open(path, "x") as file:
        file.write(text)
    say(tag)


def remove(tag: str, path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
    say(tag)


def tcp(tag: str, address: str, port: str, mark: str) -> None:
    threading.Thread(target=_send, args=(tag, socket.SOCK_STREAM, address, port, mark)).start()


def udp(tag: str, address: str, port: str, mark: str) -> None:
    threading.Thread(target=_send, args=(tag, socket.SOCK_DGRAM, address, port, mark)).start()


def _send(tag: str, kind: int, address: str, port: str, mark: str) -> None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind) as sender:
            sender.settimeout(TIMEOUT)
            sender.connect((address, int(port)))
            sender.send(f"GET /{mark} HTTP/1.0\r\n\r\n".encode())
            if kind == socket.SOCK_STREAM:
                sender.recv(1)
        say(tag, "sent")
    except OSError as error:
        say(tag, str(error))


def look_up(tag: str, name: str) -> None:
    try:
        socket.getaddrinfo(name.encode(), 9)
        say(tag, "sent")
    except OSError as error:
        say(tag, str(error))
