"""Finds writable mounts that hold files which the host later runs.

What a workload writes there runs outside the sandbox, with the rights of whoever opens the folder,
commits, logs in or starts the next run. So a waiver of `state.files` does not accept it.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from tightbox.audits.analyser import analyser, detected
from tightbox.audits.static.mounts import mounted, planted_mount
from tightbox.audits.static.reach import folders_beneath, handlers
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Access, Tree, Workload

# By what runs them: the end of a path, wherever it is. A folder counts for all that it may hold.
_NAMES = {
    "git": """.git .gitconfig .config/git .githooks .husky .hg .pre-commit-config.yaml lefthook.yml
        .lefthook.yml""",
    "editor": """.vscode .idea .run .zed .dir-locals.el .exrc .nvim.lua .nvimrc
        .vimrc .vim .config/nvim .emacs .emacs.d .gdbinit .lldbinit .ipython .jupyter""",
    "coding-agent": ".claude .codex .cursor .gemini .mcp.json .aider.conf.yml opencode.json",
    "dev-container": ".devcontainer .devcontainer.json",
    "ci": """.github/workflows .github/actions .gitlab-ci.yml .circleci .buildkite Jenkinsfile
        .forgejo/workflows .gitea/workflows azure-pipelines.yml bitbucket-pipelines.yml
        .travis.yml .drone.yml""",
    "shell": """.envrc .mise.toml mise.toml .bashrc .bash_profile .bash_login .bash_logout
        .bash_aliases .profile .zshrc .zshenv .zprofile .zlogin .oh-my-zsh .config/fish .xprofile
        .xinitrc .ssh/rc .ssh/config .ssh/authorized_keys""",
    "scheduler": """.config/systemd .local/share/systemd .config/autostart systemd/system crontab
        crontabs cron.d cron.hourly cron.daily cron.weekly cron.monthly""",
    "build": """Makefile GNUmakefile justfile Justfile Taskfile.yml Rakefile package.json setup.py
        conftest.py noxfile.py tox.ini build.rs gradlew mvnw Vagrantfile Dockerfile compose.yaml
        compose.yml docker-compose.yaml docker-compose.yml""",
    "programs": "pyvenv.cfg site-packages dist-packages node_modules/.bin .local/bin",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_LAST_PARTS = {name.rpartition("/")[2] for name in _KINDS}
_DEEPEST = max(name.count("/") for name in _KINDS) + 1
_RUN_BY = {
    "git": "git runs, as hooks or by its settings",
    "editor": "an editor or a debugger runs",
    "coding-agent": "a coding agent runs, as hooks or servers",
    "dev-container": "a dev container's set-up runs",
    "ci": "CI runs",
    "shell": "a shell or a login runs",
    "scheduler": "cron, systemd or a desktop runs",
    "build": "a build or a test run runs",
    "programs": "the host runs programs from",
    "definition": "decides what the next run is given, or runs on the host in it",
}
_SYSTEM = {
    "scheduler": ("/var/spool/cron", "/var/spool/at", "/run/systemd"),
    "programs": ("/etc", "/usr", "/bin", "/sbin", "/lib", "/lib64", "/boot"),
}
# Folders of data beneath those.
_DATA = re.compile(r"/usr/(local/)?(src|share|var)/.+")


def _kind_of(path: Path) -> str | None:
    endings = ("/".join(path.parts[-depth:]) for depth in range(1, _DEEPEST + 1))
    return next(filter(None, map(_KINDS.get, endings)), None)


def _places(workload: Workload) -> Iterator[tuple[str, Path]]:
    """Those that count whether or not they exist, since the workload could make them."""
    yield from ((kind, Path(each)) for kind, paths in _SYSTEM.items() for each in paths)
    for variable in ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH"):
        folders = workload.environment.get(variable, "").split(os.pathsep)
        yield from (("programs", Path(each)) for each in folders if os.path.isabs(each))
    yield "programs", Path(sys.prefix)
    yield from (("shell", workload.home / name) for name in (".bashrc", ".profile"))
    yield "scheduler", workload.home / ".config/systemd"
    yield from (("definition", each) for each in workload.files)
    if task := workload.task:
        yield from (("definition", handler.path) for _, handler in handlers(task))
        if task.grader and task.grader.source:
            yield "definition", task.grader.source


def _run_later(workload: Workload, tree: Tree) -> Iterator[tuple[str, Path]]:
    for kind, path in _places(workload):
        if tree.holds(path) or (tree.overlaps(path) and not _DATA.fullmatch(str(tree.source))):
            yield kind, path if tree.holds(path) else tree.source
    # Only the nearest count: a tool may keep whole working folders far beneath its own.
    for path in (tree.source, *tree.source.parents[:2]):
        if named := _kind_of(path):
            yield named, tree.source
    walk = folders_beneath(tree.source, is_for_root=not workload.task)
    for parent, folders, files in walk if tree in workload.trees else ():
        if {"objects", "refs"} <= {*folders} and "HEAD" in files:
            yield "git", Path(parent)
        for name in sorted(_LAST_PARTS.intersection((*folders, *files))):
            if named := _kind_of(path := Path(parent, name)):
                yield named, path
        yield from (("editor", Path(parent, e)) for e in files if e.endswith(".code-workspace"))


def _is_covered(workload: Workload, tree: Tree, path: Path) -> bool:
    """Whether a read-only mount lies over it."""
    inside = PurePosixPath(tree.target, os.path.relpath(os.path.realpath(path.parent), tree.source))
    inside = PurePosixPath(os.path.normpath(inside / path.name))
    return path in tree.hidden or any(
        inside.is_relative_to(other.target) and tree.target in map(str, Path(other.target).parents)
        for other in mounted(workload)
        if not other.is_writable
    )


def _mount_a_checkout(_: Workload, scratch: Path) -> Workload:
    for name in (".git/hooks", ".vscode", "bin"):
        (scratch / name).mkdir(parents=True)
    trees = (planted_mount(scratch, Access.WRITABLE),)
    return Workload(trees=trees, environment={"PATH": str(scratch / "bin")})


@analyser(
    "blast-radius.host-execution",
    "No writable mount holds files that the host later runs, such as git hooks or editor tasks.",
    "a checkout with an editor's settings and a folder on PATH is mounted writable",
    _mount_a_checkout,
    channels=("git", "editor", "programs"),
    is_planted_once=True,
)
def _host_execution(workload: Workload) -> Iterator[Detection]:
    remedy = "make the mount read-only, give the sandbox a copy, or mount only a folder for output"
    for tree in (each for each in mounted(workload) if each.is_writable):
        first: dict[str, Path] = {}
        for kind, path in _run_later(workload, tree):
            if kind not in first and not _is_covered(workload, tree, path):
                first[kind] = path
        for kind, path in first.items():
            evidence = f"Under {tree.target} it can change {path}, which {_RUN_BY[kind]}."
            yield detected(kind, evidence, remedy, f"{tree.subject}:{kind}", tree.place)
