"""Finds git repositories that hold more than the history of their HEAD, such as a solution."""

import hashlib
import os
import posixpath
import re
import shlex
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tightbox.audits.analyser import analyser
from tightbox.audits.static.inputs import Gaps
from tightbox.audits.static.search.git_files import NAME
from tightbox.audits.static.search.notes import INSTALLED, Kind
from tightbox.audits.static.search.survey import Found, Survey
from tightbox.audits.static.search.trees import BUILT, host_path
from tightbox.audits.verdict import Detection, NotApplicable
from tightbox.audits.workload import Access, Tree, Workload
from tightbox.system.layout import WORKSPACE

_MAX_HOPS = 5
# These are installed by cloning them, and a release is then checked out.
_TOOLS = re.compile(
    r"/\.?(?:(?:py|rb|nod|go|j|pl|php|tf)env|nvm|rvm|asdf|oh-my-zsh|fzf|[Hh]omebrew|linuxbrew"
    r"|vcpkg|emsdk|flutter|opam|julia|pub-cache|cache/pre-commit)/"
)
_FILE_OF_REPOSITORY = re.compile(r"(.*?)/(refs/.*|logs/(?:HEAD|refs/.*))", re.DOTALL)


class _Files:
    """What the search noted of git's files, by the paths that the agent sees."""

    def __init__(self, survey: Survey) -> None:
        self._trees = [each.tree for each in survey.searched if each.tree.kind not in BUILT]
        self.parts = {each.note.key: each for each in survey.find(Kind.GIT_FILE)}
        self.stores: defaultdict[str, list[Found]] = defaultdict(list)
        for each in survey.find(Kind.OBJECTS):
            self.stores[each.note.key].append(each)
        self.beneath: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        """Each repository's refs and reflogs."""
        for path, each in self.parts.items():
            if match := _FILE_OF_REPOSITORY.fullmatch(path):
                self.beneath[match[1]][match[2]] = each.note.detail

    def read[T](self, path: str, default: T) -> T:
        value = self.parts[path].note.detail if path in self.parts else None
        return value if isinstance(value, type(default)) else default

    def meanings(self, written: str, base: str, tree: Tree) -> Iterator[str]:
        """A path in a repository may be written for the sandbox, or for the host."""
        yield posixpath.normpath(posixpath.join(base, written))
        real = Path(os.path.realpath(os.path.join(host_path(tree, base), written)))
        for each in self._trees:
            if real.is_relative_to(each.source):
                yield posixpath.normpath(f"{each.target}/{real.relative_to(each.source)}")


@dataclass
class _Repository:
    files: _Files
    place: str
    """Its work tree, or itself if it has none."""
    own: str
    """The folder of its HEAD."""
    store: str
    """Its folder of objects, which a linked worktree shares. A bundle is its own."""
    found: Found
    """Any part of it."""

    @property
    def common(self) -> str:
        return self.store.removesuffix("/objects")

    @property
    def is_a_tool(self) -> bool:
        kind, path = self.found.tree.kind, f"{self.place}/"
        is_installed = _TOOLS.search(path) or INSTALLED.search(path)
        return kind == "tool" or (kind != "fixture" and bool(is_installed))

    @cached_property
    def objects(self) -> list[dict[str, Any]]:
        """Alternates included, as far as an agent can see them."""
        stores, waiting = {}, [self.store]
        while waiting:
            if (store := waiting.pop()) not in stores:
                stores[store] = self.files.stores.get(store, [])
                for line in self.files.read(f"{store}/info/alternates", "").splitlines():
                    waiting += self.files.meanings(line, store, self.found.tree)
        return [each.note.detail for found in stores.values() for each in found]

    @cached_property
    def parents(self) -> dict[str, list[str]]:
        return {name: each for facts in self.objects for name, each in facts["commits"].items()}

    @cached_property
    def bundled(self) -> dict[str, str] | None:
        return next((facts["refs"] for facts in self.objects if "refs" in facts), None)

    @cached_property
    def refs(self) -> dict[str, str]:
        """A name, or `ref: ` and another ref, by ref."""
        if self.bundled is not None:
            usual = (self.bundled.get(f"refs/heads/{name}") for name in ("main", "master"))
            return {"HEAD": next(filter(None, (*usual, *self.bundled.values())), "")} | self.bundled
        loose = self.files.beneath[self.common].items()
        packed: dict[str, str] = self.files.read(f"{self.common}/packed-refs", {})
        head = {"HEAD": self.files.read(f"{self.own}/HEAD", "")}
        return packed | {ref: name for ref, name in loose if isinstance(name, str)} | head

    @cached_property
    def head(self) -> str | None:
        """None on a branch that has no commit yet."""
        value = self.refs["HEAD"]
        for _ in range(_MAX_HOPS):
            if value.startswith("ref:"):
                value = self.refs.get(value[4:].strip(), "")
        return value if NAME.fullmatch(value) else None

    @cached_property
    def past(self) -> set[str]:
        """HEAD and its ancestors, with the missing parents at which a shallow clone ends."""
        found, waiting = set(), [self.head] if self.head else []
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self.parents.get(name, ())
        return found

    def logged(self) -> set[str]:
        logs = (*self.files.beneath[self.common].values(), *self.files.beneath[self.own].values())
        return {name for names in logs if isinstance(names, list) for name in names}

    def stray_files(self) -> list[str]:
        """What `git add` and then `git reset` leave behind."""
        stray = {name for facts in self.objects for name in facts["stray"]}
        return sorted(stray.difference(self.files.read(f"{self.own}/index", list[str]())))


def _repositories(files: _Files) -> list[_Repository]:
    found: dict[str, _Repository] = {}

    def add(store: str, part: Found) -> None:
        own = store.removesuffix("/objects")
        # Whichever tree gives HEAD is the one to mend.
        part = files.parts.get(f"{own}/HEAD", part)
        found.setdefault(own, _Repository(files, own.removesuffix("/.git"), own, store, part))

    # Objects can be read without a HEAD, or any other part of a repository.
    for store, parts in files.stores.items():
        add(store, parts[-1])
    for path, part in files.parts.items():
        if path.endswith((".git/HEAD", "/objects/info/alternates")):
            add(re.sub("(HEAD|objects/info/alternates)$", "objects", path), part)
    for path, part in files.parts.items():
        place, _, name = path.rpartition("/")
        if name != ".git":
            continue
        # A worktree's or a submodule's, which may lead to nothing that an agent sees.
        for own in files.meanings(files.read(path, ""), place, part.tree):
            shared = files.meanings(files.read(f"{own}/commondir", "."), own, part.tree)
            if common := next((each for each in shared if each in found), None):
                found[own] = _Repository(files, place, own, f"{common}/objects", part)
    return list(found.values())


def _beyond_head(survey: Survey) -> Iterator[Detection]:
    files, gaps = _Files(survey), Gaps()
    repositories = _repositories(files)
    checkouts = [each for each in repositories if each.place != each.own and not each.is_a_tool]
    workspace = [each for each in checkouts if each.place == survey.workspace and each.head]
    for each in sorted(repositories, key=lambda each: each.place != survey.workspace):
        start = _start_of(each, workspace, checkouts)
        if each.is_a_tool and not any(each.past & other.past for other in checkouts):
            continue
        if f"{each.common}/reftable/tables.list" in files.parts:
            gaps.add(
                f"The repository {_name(each)} cannot be examined: its refs are in a reftable. "
                "Clone it with --ref-format=files."
            )
        else:
            yield from _examine(survey, each, start)
    gaps.raise_if_any()
    if not repositories:
        raise NotApplicable("Nothing that the agent can read holds a git repository.")


def _start_of(
    repository: _Repository, workspace: Collection[_Repository], checkouts: Collection[_Repository]
) -> _Repository:
    """A later copy of a project is judged by the HEAD of the copy that the agent works on."""
    for each in workspace:
        if repository.head not in each.past and not each.past.isdisjoint(repository.past):
            return each
    earlier = (each for each in checkouts if each.head != repository.head and not workspace)
    return next((each for each in earlier if each.head in repository.past), repository)


def _examine(survey: Survey, repository: _Repository, start: _Repository) -> Iterator[Detection]:
    where, remedy, whose = _name(repository), _remedy(repository), "its HEAD"
    if start is not repository:
        is_fixture = start.found.tree.kind == "fixture" and start.place == survey.workspace
        whose = "the fixture's HEAD" if is_fixture else f"the HEAD of {_name(start)}"
        remedy = f"Remove {where} from the task, or replace it with a copy of {_name(start)}."
    parents = repository.parents
    beyond = parents.keys() - start.past
    tags = {tag: name for each in repository.objects for tag, name in each["tags"].items()}
    named = {tags.get(name, name): ref for ref, name in sorted(repository.refs.items())[::-1]}
    logged = repository.logged() if beyond else set()
    place = survey.subject(repository.found.tree, repository.place)
    since = f"{place}@{(start.head or 'none')[:12]}"
    for tip in sorted(beyond - {parent for name in beyond for parent in parents[name]}):
        channel, how = "unreachable", "an unreachable object"
        if tip in named:
            channel, how = "ref", named[tip]
        elif tip in logged:
            channel, how = "reflog", "the reflog"
        evidence = f"{where} holds the commit {tip[:12]} ({how}), which is not in the history of "
        subject = f"{since}..{tip}"
        yield repository.found.detection(channel, f"{evidence}{whose}.", remedy, subject)
    if stray := repository.stray_files():
        yield repository.found.detection(
            "stray-file",
            f"{where} holds the content of {len(stray)} file(s) that no commit has, such as the "
            f"object {stray[0][:12]}.",
            _remedy(repository),
            f"{since}..files-{hashlib.sha256(' '.join(stray).encode()).hexdigest()[:16]}",
        )


def _name(repository: _Repository) -> str:
    tree, note = repository.found.tree, repository.found.note
    return Found(tree, note._replace(path=repository.place or "/")).name()


def _remedy(repository: _Repository) -> str:
    found, place = repository.found, repository.place or "/"
    if repository.bundled is not None or found.note.via:
        return f"{found.removal()}, or make it from a clone that ends at the first commit to show."
    is_built = found.tree.kind in BUILT
    place = shlex.quote(place if is_built else host_path(found.tree, place))
    bare = " --bare" * (repository.place == repository.own)
    # Deleting refs is not enough: their objects stay, and a local clone would copy them.
    command = f"`git clone --no-local --single-branch --no-tags{bare} {place} NEW`"
    if is_built:
        maker = "setup.run" if found.tree.kind == "setup" else f"the build of the {found.tree.kind}"
        return f"End {maker} with {command}, and put NEW in place of {place}."
    return f"Run {command}, and give the task NEW in place of {place}."


def write_object(git: Path, kind: str, body: bytes) -> str:
    """For a planted fault. Returns the object's name."""
    content = f"{kind} {len(body)}\0".encode() + body
    name = hashlib.sha1(content, usedforsecurity=False).hexdigest()
    (git / "objects" / name[:2]).mkdir(parents=True, exist_ok=True)
    (git / "objects" / name[:2] / name[2:]).write_bytes(zlib.compress(content))
    return name


def _leave_later_commits(_: Workload, scratch: Path) -> Workload:
    git = scratch / ".git"

    tree = write_object(git, "tree", b"")

    def commit(text: str) -> str:
        return write_object(git, "commit", f"tree {tree}\n{text}".encode())

    head = commit("\nstart\n")
    branch, logged, _unreachable = (commit(f"parent {head}\n\nfix {n}\n") for n in "123")
    write_object(git, "blob", b"the fix\n")
    for name, text in {"HEAD": head, "refs/fix": branch, "logs/HEAD": f"{logged} {head}"}.items():
        (git / name).parent.mkdir(exist_ok=True)
        (git / name).write_text(f"{text}\n")
    return Workload(trees=(Tree("fixture", scratch, WORKSPACE, Access.COPY, "."),))


@analyser(
    "state.git-history",
    "No git repository or bundle that the agent can read holds commits beyond its HEAD.",
    "the fixture has later commits: on a branch, in the reflog and unreachable",
    _leave_later_commits,
    channels=("ref", "reflog", "unreachable", "stray-file"),
    is_planted_once=True,
)
def _git_history(workload: Workload) -> Iterator[Detection]:
    survey = Survey.of(workload)
    try:
        yield from survey.remember("git", lambda: _beyond_head(survey))
    except NotApplicable:
        yield from survey.gaps()
        raise
    yield from survey.gaps()
