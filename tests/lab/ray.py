"""A real Ray cluster, each of whose machines has network, mount and PID namespaces of its own.

The head runs no trials, and the driver joins its network. The nodes cannot see the driver's files.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from pyroute2 import IPRoute

from tests.lab.callers import PROJECT, eventually, live_processes
from tightbox.audits.lab.namespace import require_lab
from tightbox.system import syscalls

HEAD = "10.88.0.1"
PORT = 6379
ADDRESS = f"{HEAD}:{PORT}"
NODE_MEMORY = 2 << 30

_EVERY_PROTOCOL = 3

SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    # Otherwise Ray finds its own address by connecting a socket to a public resolver.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # With none, Ray does not ask a cloud's metadata service what kind they are.
    "RAY_OVERRIDE_RESOURCES": json.dumps({"TPU": 0, "GPU": 0}),
}


class Machine:
    def __init__(self, address, folder):
        self.address = address
        self.folder = folder
        self.process = None
        self.network = _in_new_thread(_new_network)

    @property
    def is_up(self):
        return (self.folder / "up").exists()

    def start(self, cpus, hidden, env):
        self.folder.mkdir()
        env = {"PATH": os.defpath, "HOME": str(self.folder), "LANG": "C.UTF-8", **SETTINGS, **env}
        command = [sys.executable, "-m", __name__, self.address, str(cpus), str(self.folder)]

        def isolate():
            os.unshare(os.CLONE_NEWNS)
            syscalls.mount(
                "proc", "/proc", "proc", syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
            )
            for folder in hidden:
                syscalls.mount("tmpfs", str(folder), "tmpfs", syscalls.MS_RDONLY)

        def spawn():
            os.setns(self.network, os.CLONE_NEWNET)
            os.unshare(os.CLONE_NEWPID)
            with open(self.folder / "log", "w") as log:
                options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                options["start_new_session"] = True
                return subprocess.Popen(
                    command, env=env, cwd=PROJECT, preexec_fn=isolate, **options
                )

        self.process = _in_new_thread(spawn)

    def wait_until_up(self):
        eventually(lambda: self.is_up or self.process.poll() is not None, 120)
        assert self.is_up, (self.folder / "log").read_text()

    def kill(self):
        """It is PID 1 of its namespace, so all of the machine's processes go with it."""
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextmanager
    def tapped(self):
        """Yields a list that fills with every packet to or from this machine's link."""

        def open_tap():
            os.setns(self.network, os.CLONE_NEWNET)
            return socket.socket(socket.AF_PACKET, socket.SOCK_RAW)

        def record():
            while not is_over.is_set():
                with suppress(TimeoutError):
                    packets.append(tap.recv(1 << 17))

        packets, is_over = [], threading.Event()
        with _in_new_thread(open_tap) as tap, ThreadPoolExecutor(1) as thread:
            tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)
            tap.bind(("eth0", _EVERY_PROTOCOL))
            tap.settimeout(0.1)
            thread.submit(record)
            try:
                yield packets
            finally:
                is_over.set()

    def runs(self, text):
        processes = live_processes()

        def is_here(pid):
            return pid == self.process.pid or (pid in processes and is_here(processes[pid][0]))

        return any(
            command.startswith(text) and is_here(pid) for pid, (_, command) in processes.items()
        )


class Cluster:
    def __init__(self, folder, drivers_folders):
        require_lab()
        self._folder = folder
        self._hidden = drivers_folders
        self.nodes = []
        self.head = Machine(HEAD, folder / "head")

    def __enter__(self):
        def prepare(routes):
            routes.addr("add", index=1, address=HEAD, prefixlen=32)
            syscalls.write_proc("sys/net/ipv4/ip_forward", "1")

        _configure(self.head, prepare)
        self.head.start(0, [], {})
        return self

    def __exit__(self, *_):
        for machine in (*self.nodes, self.head):
            machine.kill()
            os.close(machine.network)

    def add_node(self, cpus=2, **env):
        """It is still starting."""
        number = len(self.nodes) + 1
        node = Machine(f"10.88.{number}.2", self._folder / f"node-{number}")
        self.nodes.append(node)
        link, router = f"node{number}", f"10.88.{number}.1"

        def plug(routes):
            peer = {"ifname": "eth0", "net_ns_fd": node.network}
            routes.link("add", ifname=link, kind="veth", peer=peer)
            _bring_up(routes, link, router)

        def route(routes):
            _bring_up(routes, "eth0", node.address)
            routes.route("add", dst="10.88.0.0/16", gateway=router)

        _configure(self.head, plug)
        _configure(node, route)
        node.start(cpus, self._hidden, env)
        return node

    def as_driver(self, caller, **env):
        """Options for a process of the caller's on the head's network."""
        join = partial(os.setns, self.head.network, os.CLONE_NEWNET)
        scratch = {"RAY_TMPDIR": str(self._folder)}
        return {"preexec_fn": join, "env": caller.env | SETTINGS | scratch | env}


def _in_new_thread(work):
    """Namespaces belong to a thread, so the suite's own stay as they are."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _new_network():
    os.unshare(os.CLONE_NEWNET)
    with IPRoute() as routes:
        routes.link("set", index=1, state="up")
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _configure(machine, change):
    def work():
        os.setns(machine.network, os.CLONE_NEWNET)
        with IPRoute() as routes:
            change(routes)

    _in_new_thread(work)


def _bring_up(routes, link, address):
    (index,) = routes.link_lookup(ifname=link)
    routes.addr("add", index=index, address=address, prefixlen=24)
    routes.link("set", index=index, state="up")


def _be_machine(address, cpus, folder):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class WithoutDashboard(Node):
        # `ray start` runs this even with the dashboard and usage reporting off, and it asks the
        # clouds' metadata addresses where it is.
        def start_api_server(self, **_):
            self._webui_url = ""

    is_head = address == HEAD
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    own = (
        {"gcs_server_port": PORT, "_system_config": quick} if is_head else {"gcs_address": ADDRESS}
    )
    parameters = RayParams(
        node_ip_address=address,
        num_cpus=cpus,
        memory=NODE_MEMORY,
        object_store_memory=100 << 20,
        temp_dir=str(folder / "ray"),
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        # If they are left to choose, a busy machine misses Ray's deadline for reporting them.
        metrics_agent_port=7001,
        metrics_export_port=7002,
        dashboard_agent_listen_port=7003,
        runtime_env_agent_port=7004,
        **own,
    )
    assert is_head or eventually(lambda: (folder.with_name("head") / "up").exists(), 120)
    node = WithoutDashboard(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=False)
    (folder / "up").write_text(node.node_id)
    while True:
        os.wait()


if __name__ == "__main__":
    _be_machine(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
