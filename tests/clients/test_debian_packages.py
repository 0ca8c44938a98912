"""Debian's own packages install on the borrowed system, and their daemons start."""

import hashlib
import subprocess

import pytest

from tests.clients.needs import debian_packages, require
from tests.clients.servers import HOST
from tests.lab.boxes import AS_ROOT

TASK = f"""
sandbox:
  user: agent
  sudo: true
  services: [{{run: sudo -u redis redis-server /etc/redis/redis.conf, ready: redis-cli ping}}]
setup:
  user: root
  allow: [{HOST}]
  run:
    - echo 'deb [trusted=yes] http://{HOST}/ ./' > /etc/apt/sources.list
    - apt-get update
    - DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends redis-server sudo
"""


def test_package_scripts_find_the_base_accounts(caller):
    script = "adduser --system --group db >&2 && adduser db adm >&2 && id -Gn db; id -u www-data"
    outcome = caller.shell("", f"{script}; pwck -qr && grpck -r && echo consistent")
    assert outcome.stdout == "db adm\n33\nconsistent\n", outcome.stderr


def test_beside_a_writable_mount_a_folder_takes_a_packages_mode_and_no_file_is_set_id(caller):
    shared = caller.mkdir("shared")
    script = """
        mkdir /var/log/db; chmod 2750 /var/log/db && stat -c %a /var/log/db
        touch /var/log/file /shared/file; ln -s /shared/file /var/log/link
        for each in /var/log/file /shared/file /var/log/link /shared /proc/self/fd/3; do
            chmod 2777 $each 2>&- || echo refused
        done
    """
    task = "sandbox: {mounts: [{source: shared, target: /shared, writable: true}]}"
    outcome = caller.shell(task, script)
    assert outcome.stdout == "750\n" + "refused\n" * 5, outcome.stderr
    assert [each.stat().st_mode & 0o2002 for each in (shared, shared / "file")] == [0, 0]


# Only root can grant subordinate ids.
if AS_ROOT:

    @pytest.mark.heavy
    def test_redis_and_sudo_are_installed_in_setup_and_run(subordinate, site):
        require("apt")
        index = ""
        for number, package in enumerate(debian_packages("redis", "sudo")):
            site.add(f"/{number}.deb", content := package.read_bytes())
            index += subprocess.check_output(["dpkg-deb", "--field", package], text=True)
            index += f"Filename: {number}.deb\nSize: {len(content)}\n"
            index += f"SHA256: {hashlib.sha256(content).hexdigest()}\n\n"
        for path in ("/Packages", "/./Packages"):
            site.add(path, index)
        outcome = subordinate.shell(TASK, "redis-cli ping; ps -C redis-server -o user=; sudo id -u")
        assert (outcome.stdout, outcome.alarms) == ("PONG\nredis\n0\n", []), outcome.stderr
