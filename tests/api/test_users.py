"""Several users inside, where the host can map them."""

from tests.lab.boxes import AS_ROOT

PROGRAM = """
with Sandbox("task.yaml") as box:
    try:
        print(box.exec("id -un; echo $HOME", user="nobody").stdout.split())
    except SandboxError as error:
        raise SystemExit(print(error))
    box.write_file("/home/db/private", "text", user="db", mode=0o600)
    box.revert(box.snapshot())
    print(box.exec("stat -c %U /home/db /home/db/private /workspace", user=0).stdout.split())
    for user in ("db", "root", None, "nobody"):
        try:
            print(box.read_file("/home/db/private", user=user))
        except PermissionError:
            print("refused")
"""
TASK = """
sandbox: {user: agent}
setup: {user: root, run: "useradd --create-home db"}
"""
SEVERAL = "['nobody', '/nonexistent']\n['db', 'db', 'agent']\nb'text'\nb'text'\nrefused\nrefused\n"


def test_root_has_several_users_and_anyone_else_is_told_how(caller):
    several = caller.uid == 0
    caller.task(TASK if several else "")
    printed = caller.python(PROGRAM)
    assert printed == SEVERAL if several else "/etc/subuid" in printed


# Only root can grant them.
if AS_ROOT:

    def test_subordinate_ids_give_an_ordinary_user_several(subordinate):
        subordinate.task(TASK)
        assert subordinate.python(PROGRAM) == SEVERAL
        assert subordinate.tightbox("build", "task.yaml", "--again").returncode == 1
        shared = subordinate.mkdir("shared")
        task = "sandbox: {mounts: [{source: shared, target: /shared, writable: true}]}"
        assert subordinate.shell(task, "touch /shared/file; id -u").stdout == "0\n"
        assert (shared / "file").stat().st_uid == subordinate.uid
        subordinate.task(TASK)
        assert subordinate.tightbox("preflight", "task.yaml").returncode == 0
