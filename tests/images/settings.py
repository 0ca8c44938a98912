"""What an image's ENV, USER and WORKDIR must do. Each backend's tests run these same cases."""

from tests.lab.boxes import changes, output
from tests.lab.images import PATH, busybox, file, folder, layer, symlink

PASSWD = """\
root:x:0:0::/root:/bin/sh
app:x:1200:100::/srv/app-home:/bin/sh
large:x:1000680000:70000::/home/large:/bin/sh
"""
GROUP = "root:x:0:\nstaff:x:50:app\nusers:x:100:\nvideo:x:44:other,app\n"
APP = {"uid": 1200, "gid": 100}
LAYERS = [
    busybox(),
    layer(
        {
            "var/passwd": PASSWD,
            "etc/passwd": symlink("../var/passwd"),
            "etc/group": GROUP,
            "srv/app-home": folder(**APP),
            "home/large": folder(uid=1000680000, gid=70000, mode=0o700),
            "app": folder(**APP, mode=0o750),
            "app/main.txt": file("broken\n", **APP),
            "app/link": symlink("main.txt", **APP),
            "app/lib": folder(**APP),
            "app/lib/a": file("a\n", **APP),
            "app/old": folder(**APP),
            "app/old/b": file("b\n", **APP),
            "opt/tool/bin/greet": "#!/bin/sh\necho hello\n",
            "current": symlink("srv/../app"),
        }
    ),
]
AT_APP = {
    "User": "app",
    "WorkingDir": "/app",
    "Env": [PATH.replace("=", "=/opt/tool/bin:"), "A=image", "B=image", "PIP_CERT=/own.pem"],
}
GRADED = """
credentials:
  - {name: home, kind: github, file: ~/.token}
  - {name: here, kind: github, file: .env}
artifacts: [/app/main.txt]
grader: {run: 'test "$(cat main.txt)" = fixed -a -f lib2/a -a ! -e old', score: exit-code}
"""
WORK = "echo fixed > main.txt && mv lib lib2 && rm -r old"

# The image's USER, and its ids, groups and home as Docker gives them.
USERS = {
    "1200": "1200 100 100 44 50 /srv/app-home",
    "app:staff": "1200 50 50 /srv/app-home",
    "4321": "4321 0 0 /",
    "large": "1000680000 70000 70000 /home/large",
}
# The image's WORKDIR, and where that puts the workspace.
WORKDIRS = {
    "/": "/workspace",
    "/current/lib": "/app/lib",
    "/new/a b,c:d\\e": "/new/a b,c:d\\e",
    "/root": "/root",
    "/tmp": "/tmp",
    "/tmp/build": "/tmp/build",
    "/etc": "/etc",
}


def check_work_in_app(boxes, system):
    """`system` holds the keys of `sandbox` that name an image with the settings `AT_APP`."""
    with boxes.new(f"sandbox: {{{system}, env: {{B: task}}}}", GRADED) as box:
        seen = output(box, "greet; pwd; id -un; echo $A $B $HOME $PIP_CERT; stat -c %u:%g:%a .")
        assert seen.split() == [
            *("hello", "/app", "app", "image", "task", "/srv/app-home"),
            *("/etc/ssl/certs/ca-certificates.crt", "1200:100:750"),
        ]
        output(box, "grep -q ghp_ /srv/app-home/.token && grep -q ghp_ /app/.env")
        assert changes(box) == {}
        output(box, WORK)
        snapshot = box.snapshot()
        box.revert()
        assert box.read_file("main.txt") == b"broken\n"
        box.revert(snapshot)
        assert changes(box) == {
            "/app/main.txt": "changed",
            "/app/lib/a": "removed",
            "/app/lib2/a": "added",
            "/app/old/b": "removed",
        }
        assert (
            b"--- a/main.txt\n+++ b/main.txt\n@@ -1 +1 @@\n-broken\n+fixed" in box.patch().content
        )
    assert [box.summary[name] for name in ("score", "workdir", "user")] == [1, "/app", "app"]
    assert (box.folder / "artifacts/main.txt").read_text() == "fixed\n"


def check_user(boxes, system, expected):
    task = f"sandbox: {{{system}}}", "credentials: [{name: a, kind: github, file: ~/.token}]"
    with boxes.new(*task) as box:
        seen = output(box, "id -u; id -g; id -G; echo $HOME; grep -q ghp_ $HOME/.token")
        assert seen.split() == expected.split()
        assert changes(box) == {}


def check_workdir(boxes, system, expected):
    task = """
    credentials: [{name: a, kind: github, file: ~/.token}]
    artifacts: [made, .token, .pki, "ssl/certs/*.crt"]
    grader: {run: test -f made -a ! -f /var/elsewhere, score: exit-code}
    """
    with boxes.new(f"sandbox: {{{system}}}", task) as box:
        assert output(box, "pwd; echo > made; echo > /var/elsewhere") == f"{expected}\n"
        assert changes(box).keys() == {f"{expected}/made", "/var/elsewhere"}
        assert (box.patch().files, box.patch().withheld) == (1, [])
    summary = box.summary
    assert (summary["score"], summary["withheld_artifacts"]) == (1, [])
    assert [each["path"] for each in summary["artifacts"]] == ["made"]


def check_mount_as_workdir(boxes, system):
    """The image's WORKDIR is /app/lib."""
    task = "artifacts: [made]\ngrader: {run: test -f made, score: exit-code}"
    for number, target in enumerate(("/app", "/app/lib")):
        host = boxes.write(f"{number}/lib/own", "").parents[1]
        mount = f"mounts: [{{source: {host}, target: {target}, writable: true}}]"
        with boxes.new(f"sandbox: {{{system}, {mount}}}", task) as box:
            output(box, "touch made")
        assert (box.summary["score"], len(box.summary["artifacts"])) == (1, 1)
        assert len(list(host.glob("**/made"))) == 1


def check_the_graders_view(boxes, system):
    """The image's WORKDIR is /app/lib."""
    boxes.write("tests/expected", "42")
    grader = "{source: tests, run: 'test -f a && cmp answer /grader/expected', score: exit-code}"
    for work, score, cut in (
        ("printf 42 > answer", 1, []),
        ("ln -s /grader/expected answer", 0, ["/app/lib/answer"]),
    ):
        with boxes.new(f"sandbox: {{{system}}}", f"grader: {grader}") as box:
            output(box, work)
        links = [each["path"] for each in box.summary["grader"]["cut_links"]]
        assert (box.summary["score"], links) == (score, cut)
    task = "artifacts: [a]\ngrader: {run: test -f a, score: exit-code}"
    with boxes.new(f"sandbox: {{{system}}}", task) as box:
        box.exec("rm -r /app")
    assert (box.summary["score"], box.summary["complete"]) == (0, True)


def check_fixture_over_the_image(boxes, system):
    boxes.write("fixture/main.txt", "fixture\n")
    stated = f"sandbox: {{{system}, workspace: fixture, workdir: /current, user: root}}"
    with boxes.new(stated) as box:
        assert output(box, "id -u; pwd; cat main.txt lib/a") == "0\n/app\nfixture\na\n"
        output(box, "echo new > main.txt; echo new > lib/a")
        patch = box.patch().content
        assert (b"-fixture\n+new" in patch, b"-a\n+new" in patch) == (True, True)
    with boxes.new(f"sandbox: {{{system}, workspace: fixture}}") as box:
        assert output(box, "pwd; cat main.txt; touch new") == "/workspace\nfixture\n"
