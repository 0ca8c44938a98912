"""What the workload is and has, for root and for an ordinary caller alike."""

import os
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from tests.lab.callers import live_processes
from tests.lab.sizes import one_caller
from tightbox.system import syscalls


def test_every_namespace_is_the_sandboxs_own(caller):
    links = [
        f"/proc/self/ns/{kind}" for kind in ("user", "net", "mnt", "pid", "ipc", "uts", "cgroup")
    ]
    inside = caller.run("", "readlink", *links).stdout.split()
    assert len(inside) == len(links)
    assert not set(inside) & set(map(os.readlink, links))


def test_root_inside_is_not_the_hosts_root(caller):
    with caller.start("", "sh", "-c", "id -u; read line", "marked-workload") as running:
        assert running.stdout.readline() == "0\n"
        pids = [pid for pid, (_, name) in live_processes().items() if name.startswith("sh -c id")]
        status = Path(f"/proc/{pids[0]}/status").read_text().splitlines()
        running.communicate("\n")
    fields = dict(line.split(":\t", 1) for line in status)
    assert "0" not in fields["Uid"].split() + fields["Gid"].split()
    assert (fields["NoNewPrivs"], fields["Seccomp"]) == ("1", "2")
    assert int(fields["CapEff"], 16) == int(fields["CapBnd"], 16) == 0b11111011


def test_a_named_user_has_a_home_a_workspace_and_no_capability(caller):
    caller.mkdir("fixture")
    caller.write("fixture/notes", "one\n").chmod(0o600)
    outcome = caller.shell(
        """
        sandbox: {user: agent, workspace: ./fixture}
        credentials: [{name: key, kind: ssh-key, file: ~/.ssh/id_ed25519}]
        """,
        """
        set -e
        whoami; echo $HOME; grep CapEff /proc/self/status | cut -f2
        echo two >> notes; touch ~/new new; cat notes; stat -c %U ~/.ssh ~/.ssh/id_ed25519
        echo reopened > /dev/stdout
        """,
    )
    expected = f"agent /home/agent {0:016} one two agent agent reopened"
    assert outcome.stdout.split() == expected.split()


def test_nothing_of_the_callers_environment_is_inside(caller):
    caller.env["DEPLOY_SECRET"] = "made-up-value"
    outcome = caller.shell(
        "sandbox: {env: {MODE: test}}", "env; cat /proc/*/environ /proc/*/cmdline /proc/*/mountinfo"
    )
    assert "MODE=test" in outcome.stdout
    for private in ("made-up-value", str(caller.home), str(caller.folder), "forkserver"):
        assert private not in outcome.stdout


def test_no_descriptor_of_the_caller_is_inherited(caller):
    with open(caller.write("private", "text")) as private:
        script = "readlink /proc/$$/fd/*; ls /proc/1/fd/ /proc/1/root/"
        running = caller.start("", "sh", "-c", script, stdin=private, pass_fds=[private.fileno()])
        stdout, _ = running.communicate()
    assert [line.partition(":")[0] for line in stdout.splitlines()] == ["pipe"] * 3


def test_homes_sockets_and_the_hosts_etc_are_absent(caller):
    outcome = caller.shell(
        "",
        f"""
        find /home /root /run /tmp /opt /mnt /srv /usr/local/etc -mindepth 1 ! -path /run/lock |
            grep -vxE '/root/.pki(/nssdb(/cert9.db)?)?'
        ls -d {caller.home} /etc/machine-id /etc/ssh /etc/pip.conf /etc/environment
        cut -d: -f1,2 /etc/shadow
        """,
    )
    shipped = Path("/usr/share/base-passwd/passwd.master").read_text().splitlines()
    assert outcome.stdout.split() == [f"{row.partition(':')[0]}:*" for row in shipped]


def test_writes_are_thrown_away_and_the_host_is_unchanged(caller):
    fixture = caller.mkdir("fixture")
    caller.write("fixture/kept", "original")
    task = "sandbox: {workspace: ./fixture}"
    places = (
        "/new /etc/new /usr/bin/new /usr/local/lib/new /var/new /tmp/new /dev/shm/new ~/new new"
    )
    assert caller.shell(task, f"touch {places} && echo changed > kept").status == 0
    assert caller.shell(task, f"ls -d {places}; cat kept").stdout == "original"
    assert [path.name for path in fixture.iterdir()] == ["kept"]
    assert not Path("/usr/bin/new").exists()


def test_ordinary_tools_work(caller):
    outcome = caller.shell(
        "",
        """
        set -e
        echo a b | awk '{print $2}'
        python3 -c 'import multiprocessing as m; print(m.Pool(2).map(abs, [-1]))'
        python3 -c 'import os; os.openpty()'
        git init -q; git commit -q --allow-empty -m a
        touch file; tar --owner=123 --group=123 -cf all.tar file; tar -xf all.tar
        diff <(echo same) <(echo same)
        yes | head -1
        """,
    )
    assert (outcome.status, outcome.stdout) == (0, "b\n[1]\ny\n"), outcome.stderr


def test_git_makes_up_an_author_only_if_none_is_set(caller):
    script = """
        git init -q; git commit -q --allow-empty -m a
        git config user.email a@a.test; git commit -q --allow-empty -m b
        git log --format=%ae
    """
    outcome = caller.shell("sandbox: {user: agent}", script)
    assert outcome.stdout == "a@a.test\nagent@sandbox.invalid\n", outcome.stderr


def test_mounts_are_read_only_unless_they_say_otherwise(caller):
    data, shared = caller.mkdir("data"), caller.mkdir("shared")
    data.chmod(0o700)
    caller.write("data/private", "readable\n").chmod(0o600)
    caller.write("single", "one file\n")
    outcome = caller.shell(
        """
        sandbox:
          mounts:
            - {source: ./data, target: /data}
            - {source: ./single, target: /etc/app/single}
            - {source: ./shared, target: /workspace/shared, writable: true}
        """,
        "cat /data/private /etc/app/single; touch /data/new shared/new; chmod u+s shared/new",
    )
    assert outcome.stdout == "readable\none file\n"
    assert not (data / "new").exists()
    written = (shared / "new").stat()
    assert written.st_uid == caller.uid
    assert not written.st_mode & stat.S_ISUID


def test_a_link_in_the_fixture_leads_nowhere_on_the_host(caller):
    fixture, outside = caller.mkdir("fixture"), caller.mkdir("outside")
    caller.write("outside/secret", "host text")
    (fixture / "peek").symlink_to(outside / "secret")
    (fixture / "config").symlink_to(outside)
    task = "sandbox: {workspace: ./fixture}\n"
    assert "host text" not in caller.shell(task, "cat peek config/secret").stdout
    caller.shell(task + "credentials: [{name: a, kind: github, file: config/token}]", "true")
    assert [path.name for path in outside.iterdir()] == ["secret"]


def test_a_socket_in_the_fixture_is_left_out(trials):
    (trials.folder / "fixture").mkdir()
    (trials.folder / "fixture/file").touch()
    os.mknod(trials.folder / "fixture/daemon.sock", stat.S_IFSOCK)
    assert trials.shell("sandbox: {workspace: ./fixture}", "ls").stdout == "file\n"


def test_an_edit_to_the_fixture_shows_in_the_next_trial(trials):
    (trials.folder / "fixture").mkdir()
    for text in ("first", "other"):
        (trials.folder / "fixture/file").write_text(text)
        assert trials.shell("sandbox: {workspace: ./fixture}", "cat file").stdout == text


def test_an_abstract_socket_of_the_host_is_out_of_reach(trials):
    connect = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('\\0lab-daemon'))"
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind("\0lab-daemon")
        daemon.listen()
        assert subprocess.check_output(["python3", "-c", connect], text=True) == "0\n"
        assert trials.python("", connect).stdout != "0\n"


@pytest.fixture
def mounted_under_usr():
    """Something of the host's in a mount of its own under /usr, in the lab's namespace only."""
    syscalls.mount("tmpfs", "/usr/src", "tmpfs", 0, "mode=755")
    yield Path("/usr/src")
    syscalls.detach_mount("/usr/src")


@one_caller("root")
def test_a_mount_under_usr_is_borrowed_and_its_private_files_stay_private(
    caller, mounted_under_usr
):
    (mounted_under_usr / "public").write_text("public\n")
    # Only root can make a file that is another user's.
    if os.geteuid() == 0:
        (mounted_under_usr / "private").write_text("private\n")
        (mounted_under_usr / "private").chmod(0o600)
    outcome = caller.shell("", "cat /usr/src/*; touch /usr/bin/new && echo added")
    assert outcome.stdout == "public\nadded\n"


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("c('unshare', 0x10000000)", "ENOSYS"),
        ("c('mount', b'tmpfs', b'/mnt', b'tmpfs', 0, None)", "ENOSYS"),
        ("c('chroot', b'/tmp')", "ENOSYS"),
        ("socket.socket(socket.AF_VSOCK)", "ENOSYS"),
        ("socket.socket(socket.AF_PACKET, socket.SOCK_RAW)", "ENOSYS"),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)", "ENOSYS"),
        ("fcntl.ioctl(0, termios.TIOCSTI, b'x')", "EPERM"),
        ("socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)", "EPERM"),
        ("os.mknod('/tmp/device', 0o60600, os.makedev(1, 3))", "EPERM"),
        ("open('/proc/sys/kernel/hostname', 'w')", "EROFS"),
        ("open('/proc/1/mem')", "EACCES"),
    ],
)
def test_calls_that_lead_out_are_refused(trials, call, error):
    outcome = trials.python(
        "",
        f"""
        import ctypes, errno, fcntl, os, socket, termios
        def c(name, *arguments):
            if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
                raise OSError(ctypes.get_errno(), name)
        try:
            {call}
        except OSError as error:
            print(errno.errorcode[error.errno])
        """,
    )
    assert outcome.stdout == f"{error}\n"


def test_the_workload_cannot_end_its_init(trials):
    script = "for s in KILL TERM INT STOP HUP; do kill -$s 1; done; sleep 0.1; echo alive"
    assert trials.shell("", script).stdout == "alive\n"


def test_the_workload_can_set_its_own_limits_and_none_of_its_inits(caller):
    script = """
        for id in $(ls /proc/1/task) $$; do prlimit --pid $id --nofile=64:64 && echo $id $$; done
    """
    changed, own = caller.shell("", script).stdout.split()
    assert changed == own


def test_orphans_are_reaped(trials):
    script = "(sleep 0.01 &) ; sleep 0.3; grep -l '^State:.Z' /proc/[0-9]*/status; echo checked"
    assert trials.shell("", script).stdout == "checked\n"
