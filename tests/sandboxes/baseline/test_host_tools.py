"""Tools in the layouts that installers leave, under a home folder with secrets in it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.sizes import SHORT_LIMIT
from tests.netpolicy.task_files import load
from tightbox.sandboxes.baseline import host_tools
from tightbox.sandboxes.baseline.host_tools import HostTools, find_tools
from tightbox.sandboxes.errors import SandboxError

NODE = shutil.which("node")
BASE_PYTHON = Path(sys.base_prefix, "bin/python3")
UV = Path(sys.prefix, "bin/uv")
SECRET = "not for the agent"
NVM = ".nvm/versions/node/v20.1.0"
needs_node = pytest.mark.skipif(not NODE, reason="node is not installed")

# Builds a root of only the system and the tools, without any of the sandbox's own machinery.
ALONE = """
set -e
mount -t tmpfs tmpfs "$ROOT"
show() {{
  if [ -d "$1" ]; then mkdir -p "$ROOT$1"; else mkdir -p "$ROOT${{1%/*}}"; : >"$ROOT$1"; fi
  mount --rbind "$1" "$ROOT$1"
}}
link() {{ mkdir -p "$ROOT${{1%/*}}"; ln -s "$2" "$ROOT$1"; }}
for top in /usr /bin /lib* /dev /proc; do show "$top"; done
{steps}
exec chroot "$ROOT" /usr/bin/env -i PATH={path} /bin/sh -c {command}
"""


class Home:
    def __init__(self, scratch):
        self.scratch = scratch
        self.folder = scratch / "home"
        self.path = [self.folder / ".local/bin"]
        for name in (".npmrc", ".local/bin/other", ".local/share/keys", ".local/lib/other"):
            self.write(name, SECRET)

    def __truediv__(self, name):
        return self.folder / name

    def write(self, name, text):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_text(text)
        (self / name).chmod(0o755)

    def link(self, name, destination):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).symlink_to(destination)

    def copy(self, name, source):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, self / name)

    def find(self, names, sandbox="", more=""):
        task = load(self.scratch, f"sandbox: {{tools: [{names}], {sandbox}}}\n{more}")
        path = ":".join([*map(str, self.path), "/usr/bin", "/bin"])
        box = find_tools(task, {"HOME": str(self.folder), "PATH": path})
        for each in box.shown:
            assert each == each.resolve()
            assert not each.is_relative_to("/usr")
        for each in (*box.shown, *(Path(link) for link, _ in box.links)):
            assert set(box.shown).isdisjoint(each.parents)
        for each in self.folder.rglob("*"):
            if any(map(each.is_relative_to, box.shown)) and each.lstat().st_size == len(SECRET):
                assert each.is_symlink() or each.read_text() != SECRET, each
        return box

    def complaint(self, *arguments):
        with pytest.raises(SandboxError) as caught:
            self.find(*arguments)
        assert str(caught.value).startswith(f"{self.scratch}/task.yaml:2: the tool ")
        return str(caught.value)

    def run(self, names, command=None):
        box = self.find(names)
        steps = [shlex.join(["show", str(each)]) for each in box.shown]
        steps += [shlex.join(["link", *link]) for link in box.links]
        script = ALONE.format(
            steps="\n".join(steps),
            path=shlex.quote(":".join([*box.path, "/usr/bin", "/bin"])),
            command=shlex.quote(command or names),
        )
        (root := self.scratch / "root").mkdir(exist_ok=True)
        done = subprocess.run(
            ["unshare", "--mount", "sh", "-c", script],
            env={"ROOT": str(root), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def install_node(self, prefix=NVM):
        self.copy(f"{prefix}/bin/node", NODE)
        self.write(f"{prefix}/include/node/node.h", "")
        self.write(f"{prefix}/etc/npmrc", SECRET)
        self.path.append(self / prefix / "bin")

    def install_package(self, package, dependency, shebang="/usr/bin/env node"):
        self.write(f"{package}/package.json", json.dumps({"dependencies": {"dep": "1"}}))
        self.write(f"{package}/cli.js", f"#!{shebang}\nconsole.log(require('dep'))")
        self.write(f"{dependency}/dep/index.js", "module.exports = process.execPath")

    def install_venv(self, name, make=(BASE_PYTHON, "-m", "venv", "--without-pip"), start=None):
        subprocess.run([*make, self / name], check=True, capture_output=True, timeout=60)
        (packages,) = (self / name).glob("lib/*/site-packages")
        self.write(packages / "app.py", "import ssl, sys; print(sys.prefix)")
        self.write(f"{name}/bin/app", f"{start or f'#!{self / name}/bin/python'}\nimport app")
        self.write(f"{name}/pip.conf", SECRET)
        self.link(".local/bin/app", self / name / "bin/app")
        return packages

    def install_shim(self, name, which):
        self.write(".pyenv/libexec/pyenv", f"#!/bin/sh\n{which}")
        manager = self / ".pyenv/libexec/pyenv"
        self.write(f".pyenv/shims/{name}", f'#!/bin/bash\nexec "{manager}" exec "$program" "$@"')
        self.path.append(self / ".pyenv/shims")


@pytest.fixture
def home(tmp_path):
    yield Home(tmp_path.resolve())
    shutil.rmtree(tmp_path / "home")  # Copies of node are large.


def test_no_tools_need_nothing(tmp_path):
    assert find_tools(load(tmp_path, ""), {}) == HostTools()


def test_a_program_of_the_system_needs_nothing(home):
    box = home.find("awk, sh, ldd")
    assert (box.shown, box.links, box.path) == ((), (), ())


def test_a_lone_binary_is_shown_alone(home):
    home.copy(".cargo/bin/say", "/bin/echo")
    home.write(".cargo/bin/other", SECRET)
    home.path.append(home / ".cargo/bin")
    assert home.find("say").shown == (home / ".cargo/bin/say",)
    assert home.run("say", "say hello") == "hello"


def test_links_are_followed_through_linked_folders(home):
    home.copy("apps/v2/say", "/bin/echo")
    home.write("apps/unused/file", SECRET)
    home.link("apps/current", "unused/../v2")
    home.link("dotfiles/bin/say", "../../apps/current/say")
    home.link("bin", "dotfiles/bin")
    home.path.append(home / "apps/../bin")
    assert home.run("say", "say hello") == "hello"
    home.path[-1] = "~/bin"
    assert home.find("say").path == (str(home / "bin"),)
    assert home.run("say", "say hello") == "hello"


@needs_node
@pytest.mark.parametrize(
    "shebang", ["/usr/bin/env node", "/usr/bin/env -S -u A B=1 node --no-warnings"]
)
def test_a_global_package_under_nvm(home, shebang):
    home.install_node()
    package = f"{NVM}/lib/node_modules/@scope/agent"
    home.install_package(package, f"{package}/node_modules", shebang)
    home.link(f"{NVM}/bin/agent", "../lib/node_modules/@scope/agent/cli.js")
    home.write(".nvm/versions/node/v18.0.0/bin/node", SECRET)
    assert home.run("agent") == str(home / NVM / "bin/node")


@needs_node
@pytest.mark.parametrize("is_hoisted", [False, True])
def test_a_package_in_a_shared_prefix(home, is_hoisted):
    home.install_node(".local")
    modules = ".local/lib/node_modules"
    home.install_package(
        f"{modules}/agent", modules + ("" if is_hoisted else "/agent/node_modules")
    )
    home.link(".local/bin/agent", "../lib/node_modules/agent/cli.js")
    assert (home / modules in home.find("agent").shown) == is_hoisted
    assert home.run("agent") == str(home / ".local/bin/node")


@needs_node
def test_a_package_installed_by_pnpm(home):
    home.install_node()
    store = "global/5/.pnpm/agent@1/node_modules"
    home.install_package(f"pnpm/{store}/agent", "pnpm/global/5/.pnpm/dep@1/node_modules")
    home.link(f"pnpm/{store}/dep", "../../dep@1/node_modules/dep")
    home.link("pnpm/global/5/node_modules/agent", "../.pnpm/agent@1/node_modules/agent")
    launch = 'exec node  "$basedir/global/5/node_modules/agent/cli.js" "$@"'
    home.write("pnpm/agent", f'#!/bin/sh\nbasedir=$(dirname "$0")\n  {launch}')
    home.path.append(home / "pnpm")
    assert home.run("agent") == str(home / NVM / "bin/node")


@needs_node
def test_a_linked_working_copy_keeps_its_dot_files(home):
    home.install_node()
    home.install_package("src/agent", "src/agent/node_modules")
    home.write("src/agent/.env", SECRET)
    home.link(f"{NVM}/lib/node_modules/agent", home / "src/agent")
    home.link(f"{NVM}/bin/agent", "../lib/node_modules/agent/cli.js")
    assert home.run("agent") == str(home / NVM / "bin/node")


@pytest.mark.parametrize(
    "make",
    [
        (BASE_PYTHON, "-m", "venv", "--without-pip"),
        (BASE_PYTHON, "-m", "venv", "--without-pip", "--copies"),
        (UV, "venv", "--offline", "--no-config", "--python", BASE_PYTHON),
    ],
    ids=["venv", "copies", "uv"],
)
def test_a_virtual_environment_brings_its_base(home, make):
    if not make[0].exists():
        pytest.skip(f"{make[0].name} is not installed")
    home.install_venv(".local/share/pipx/venvs/app", make)
    home.write(".local/share/pipx/venvs/other/pyvenv.cfg", SECRET)
    assert home.run("app") == str(home / ".local/share/pipx/venvs/app")


@pytest.mark.parametrize(
    "python",
    ['"{}/bin/python"', "'{}/bin/python'", """"$(dirname -- "$(realpath -- "$0")")"/'python'"""],
)
def test_a_script_that_starts_python_through_sh(home, python):
    start = f"#!/bin/sh\n'''exec' {python.format(home / 'my tools')} \"$0\" \"$@\"\n' '''"
    home.install_venv("my tools", start=start)
    if "dirname" not in python:
        (home / ".local/bin/app").unlink()
        home.copy(".local/bin/app", home / "my tools/bin/app")
    assert home.run("app") == str(home / "my tools")


def test_a_shim_gives_way_to_the_program_behind_it(home):
    home.link(".pyenv/versions/3", sys.base_prefix)
    home.install_shim(
        "python3", f'[ "$1" = which ] && echo "{home.folder}/.pyenv/versions/3/bin/$2"'
    )
    home.write(".local/bin/by-name", "#!/usr/bin/env python3\nimport sys; print(sys.version)")
    home.write(".local/bin/by-path", f"#!{home.folder}/.pyenv/shims/python3\nprint('ran')")
    assert home.find("python3").path == (str(home / ".pyenv/versions/3/bin"),)
    assert home.run("by-name") == sys.version
    assert home.run("by-path") == "ran"


@pytest.mark.parametrize(
    ("which", "cause"),
    [
        ("echo 'pyenv: app: command not found' >&2; exit 127", "command not found"),
        ("sleep 30 & sleep 30", f"no answer in {SHORT_LIMIT} s"),
        ('echo "$HOME/.pyenv/shims/app"', "names no program"),
    ],
)
def test_a_shim_with_nothing_behind_it(home, monkeypatch, which, cause):
    monkeypatch.setattr(host_tools, "WHICH_TIMEOUT", SHORT_LIMIT)
    home.install_shim("app", which)
    assert cause in home.complaint("app")


def test_one_tool_does_not_overshadow_another(home):
    home.install_venv("venv")
    home.write("venv/bin/echo", "")
    home.path = ["/usr/bin", home / "venv/bin"]
    assert home.find("app").path == (str(home / "venv/bin"),)
    assert home.find("app, echo").path == ("/usr/bin", str(home / "venv/bin"))


def test_the_fingerprint_follows_the_tool_its_runtime_and_its_packages(home):
    packages = home.install_venv("venv", (BASE_PYTHON, "-m", "venv", "--without-pip", "--copies"))
    seen = [home.find("app").fingerprint]
    (packages / "__pycache__").mkdir()
    assert home.find("app").fingerprint == seen[0]
    for changed in ("venv/bin/app", "venv/bin/python", packages / "dep-2.dist-info/RECORD"):
        home.write(changed, "replaced")
        seen.append(home.find("app").fingerprint)
    assert len(set(seen)) == len(seen)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("#!/usr/bin/env no-such-runtime", "needs no-such-runtime, which is not on PATH"),
        ("#!/no/such/python", "needs /no: No such file"),
        ("#!/usr/bin/env app", "lead back"),
        ("#!{}/loop", "loop of links"),
        ("#!{}/.asdf/shims/node", "shim that cannot be followed"),
        ("#!/usr/bin/python3\nfrom app.cli import main", "pipx"),
    ],
)
def test_a_tool_that_could_not_run_is_refused(home, script, cause):
    home.link("loop", "loop")
    home.write(".asdf/shims/node", "#!/bin/sh")
    home.write(".local/lib/python3.12/site-packages/app/cli.py", "")
    home.write(".local/bin/app", script.format(home.folder))
    assert cause in home.complaint("app")


def test_relative_entries_of_path_are_not_searched(home, monkeypatch):
    home.write("app", "")
    monkeypatch.chdir(home.folder)
    home.path = ["", "."]
    assert "is not on PATH" in home.complaint("app")


def test_a_shared_folder_is_never_shown(home):
    home.install_venv("venv")
    home.link("venv/share", home / ".local/share")
    assert "holds other things too" in home.complaint("app")
    home.write(".local/pyvenv.cfg", "")
    assert "as its virtual environment" in home.complaint("other")


def test_a_tool_may_not_show_the_grader(home):
    packages = home.install_venv("venv")
    for source in (home / "venv", packages):
        grader = f"grader: {{run: a, source: {source}}}"
        assert "grader.source" in home.complaint("app", "", grader)


def test_a_rootfs_has_its_own_shell_but_none_of_the_hosts_programs(home):
    home.write("system.tar", "")
    rootfs = "rootfs: home/system.tar"
    home.write(".local/bin/script", "#!/bin/sh")
    home.write(".local/bin/report", "#!/usr/bin/env awk")
    assert home.find("script", rootfs).shown == (home / ".local/bin/script",)
    for name in ("awk", "report"):
        assert "sandbox.rootfs replaces" in home.complaint(name, rootfs)
