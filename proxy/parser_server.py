"""The process that parsers are forked from. It is given nothing of any trial.

A confined parser can open no file, so all that it will ever import or read is loaded here, once.
"""

import gc
import importlib
import itertools
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Never, NoReturn

from cryptography.hazmat.primitives import ciphers, hashes

from tightbox.netpolicy import names
from tightbox.netpolicy.scanner import needles
from tightbox.proxy import parser
from tightbox.proxy.confinement import Confinement, NotConfined, filter_program
from tightbox.proxy.messages import ForkParser, ParserEvent, problem_of
from tightbox.system import syscalls
from tightbox.system.ipc import Channel, ChannelClosed, close_all, unpack_pickle
from tightbox.system.link import send_alone

# What the proxy's code, or a library, imports only when it is first needed.
PRELOADED = (
    "concurrent.futures.thread",
    "encodings.ascii",
    "encodings.idna",
    "encodings.latin_1",
    "encodings.punycode",
    # `json.loads` picks one of these from a body's first bytes.
    "encodings.utf_8_sig",
    *(f"encodings.utf_{bits}{order}" for bits in (16, 32) for order in ("", "_be", "_le")),
    "hyperscan",
    "idna.uts46data",
    "numpy",
    "tightbox.netpolicy.scanner.compression",
    "tightbox.netpolicy.taskfile.network",
    "tightbox.netpolicy.taskfile.nodes",
)


def preload() -> None:
    # Or numpy would start a thread for each processor, for algebra that we never use.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    for name in PRELOADED:
        importlib.import_module(name)
    names.is_icann_suffix("example.com")
    # The first use of each kind has OpenSSL build its tables, of 3 MiB. These draw no random bytes.
    hashes.Hash(hashes.SHA256())
    ciphers.Cipher(ciphers.algorithms.AES(bytes(16)), ciphers.modes.GCM(bytes(12))).encryptor()
    filter_program(is_starting=True)
    filter_program(is_starting=False)
    syscalls.look_up_calls()


def main() -> None:
    broker = Channel[Never, ForkParser](os.dup(sys.stdin.fileno()))
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, signal.SIGKILL)
    preload()
    # A collection in a parser would touch, and so copy, every page that it shares with us.
    gc.freeze()
    with suppress(ChannelClosed):
        for forks in itertools.count():
            request, fds = broker.receive()
            if forks == 1:
                # A program's first request does not wait for these. Its parser compiles on demand.
                needles.preload()
                gc.freeze()
            if os.fork() == 0:
                broker.close()
                _become_parser(request["broker"], *fds)
            close_all(fds)


def _become_parser(broker: int, link: int, pickled: int, broker_pidfd: int) -> NoReturn:
    def tell(event: ParserEvent, *fds: int) -> None:
        send_alone(link, event, fds)

    try:
        if os.fork():
            os._exit(0)
        with syscalls.closing_fd(syscalls.pidfd_open(os.getpid())) as itself:
            tell({"type": "started", "pid": os.getpid()}, itself)
        while os.getppid() != broker and not syscalls.has_exited(broker_pidfd, 0):
            time.sleep(0.0005)
        syscalls.prctl(syscalls.PR_SET_NAME, b"tightbox-parser")
        try:
            confinement: Confinement = unpack_pickle(pickled)
            syscalls.close_all_but([link])
            if not confinement.apply():
                tell({"type": "filter_only"})
        except (NotConfined, OSError) as error:
            tell({"type": "failed", "problem": f"The proxy could not be confined: {error}."})
        else:
            parser.run(link, confinement)
    except Exception as error:
        tell({"type": "failed", "problem": problem_of(error)})
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
    os._exit(0)
