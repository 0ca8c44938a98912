"""Hosts that differ from the one that runs the suite, as far as their files can stand for them."""

import hashlib
import subprocess

import pytest

from tightbox.sandboxes import spawn
from tightbox.sandboxes.baseline.host_system import copy_vendor_files
from tightbox.sandboxes.native.backend import explain_failed_step
from tightbox.sandboxes.supervisor import Supervisor
from tightbox.sandboxes.userns import has_spare_range, parse_id_map


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    ("setting", "value", "remedy"),
    [
        ("kernel/apparmor_restrict_unprivileged_userns", "1", "tightbox doctor --apparmor-setup"),
        ("kernel/apparmor_restrict_unprivileged_userns", "0", "In a container"),
        ("kernel/unprivileged_userns_clone", "0", "kernel.unprivileged_userns_clone=1"),
        ("user/max_user_namespaces", "0", "user.max_user_namespaces="),
    ],
)
def test_refused_user_namespaces_are_diagnosed(tmp_path, setting, value, remedy):
    write(tmp_path / setting, f"{value}\n")
    assert remedy in explain_failed_step("user namespace", "Operation not permitted", tmp_path)


def test_the_apparmor_step_installs_a_narrow_launcher_that_trials_use(trials, monkeypatch):
    folder, profile = trials.folder / "libexec", trials.folder / "profile"
    monkeypatch.setattr(spawn, "LAUNCHER_FOLDER", folder)
    monkeypatch.setattr(spawn, "_PROFILE", str(profile))
    # Neither loading a profile nor giving a file to root belongs in a test.
    script = "apparmor_parser() { :; }; chown() { :; }\n" + spawn.apparmor_setup_script()
    subprocess.run(["sh"], input=script, text=True, check=True)

    attached_to = profile.read_text().split("profile tightbox ")[1].split()[0]
    assert spawn.launcher_path().match(attached_to)
    assert "python" not in profile.read_text()
    assert subprocess.run([spawn.launcher_path(), "this"], check=False).returncode == 125
    assert spawn.command_for(spawn.FORK_SERVER)[0] == str(spawn.launcher_path())
    with Supervisor() as trials.supervisor:
        assert trials.shell("", "echo inside").stdout == "inside\n"


@pytest.mark.parametrize(
    ("uid_map", "spare"), [("0 0 4294967295", True), ("0 1000 1\n1 100000 65536", False)]
)
def test_a_spare_range_needs_a_full_map(uid_map, spare):
    assert has_spare_range(parse_id_map(uid_map)) is spare


def test_only_tables_and_untouched_defaults_are_taken_from_etc(tmp_path):
    host, base = tmp_path / "host", tmp_path / "base"
    shipped = hashlib.md5(b"shipped").hexdigest()
    names = ("etc/wgetrc", "etc/inputrc", "etc/pip.conf", "etc/profile")
    write(host / "var/lib/dpkg/status", "".join(f" /{name} {shipped}\n" for name in names))
    write(host / "etc/inputrc", "shipped")
    write(host / "etc/wgetrc", "proxy_password = edited")
    write(host / "etc/pip.conf", "shipped")
    write(host / "etc/profile", "shipped").chmod(0o600)
    write(host / "etc/maven/settings.xml", "from no package")
    write(host / "etc/services", "http 80/tcp")
    copy_vendor_files(host, base)
    assert sorted(path.name for path in (base / "etc").iterdir()) == ["inputrc", "services"]
