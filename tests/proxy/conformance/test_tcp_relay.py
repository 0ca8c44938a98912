"""Bulk data under `protocol: tcp` goes through a pipe, and is counted like any other."""

from tests.lab.trials import allowing
from tightbox.audits.lab.namespace import ALLOWED

SIZE = 16 * 2**20
CLIENT = f"""
import contextlib, os, socket, threading, time
sent = os.urandom({SIZE})
connection = socket.create_connection(("allowed.test", 4000))
def send():
    with contextlib.suppress(OSError):
        connection.sendall(sent)
        connection.shutdown(socket.SHUT_WR)
threading.Thread(target=send).start()
time.sleep(0.1)
with contextlib.suppress(OSError):
    print(connection.makefile("rb").read() == sent)
"""


def test_bulk_data_arrives_whole_though_each_side_fills_up(trials, network):
    def echo(connection):
        while data := connection.recv(65536):
            connection.sendall(data)

    network.serve_tcp(ALLOWED, 4000, echo)
    outcome = trials.python(allowing("{host: allowed.test, port: 4000, protocol: tcp}"), CLIENT)
    assert outcome.stdout == "True\n"
    assert outcome.events(type="response", request_bytes=SIZE, response_bytes=SIZE, complete=True)
