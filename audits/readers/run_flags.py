"""Reads the flags of `docker run`, `podman run` or `nerdctl run` as the Compose keys that they are.

So Compose's reader judges them, and a flag has the verdict of its key. A flag that is not listed
here is not understood.
"""

import csv
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field


def _table(text: str) -> dict[str, str]:
    """`--a,-b:key` gives both flags that key. Without one, the key is spelt as the first flag."""
    rows = (each.partition(":") for each in text.split())
    return {
        flag: key or flags.split(",")[0][2:].replace("-", "_")
        for flags, _, key in rows
        for flag in flags.split(",")
    }


_ENGINES = ("docker", "podman", "nerdctl")
# They run the rest of their arguments on this host.
_LAUNCHERS = re.compile(
    r"(.*/)?(sudo|doas|env|nice|nohup|setsid|time|timeout)|-.*|[\d.]+\w?|\w+=.*"
)

_SWITCHES = _table("--privileged --read-only --init --oom-kill-disable --use-api-socket")
_VALUES = _table("""
    --network,--net:network_mode --pid --ipc --uts --userns:userns_mode --cgroupns:cgroup
    --cgroup-parent --runtime --isolation --user,-u --oom-score-adj --restart --shm-size
    --memory,-m:mem_limit --memory-swap:memswap_limit --cpus --cpu-quota --cpu-period
    --cpuset-cpus:cpuset --cpu-rt-period --cpu-rt-runtime --pids-limit
""")
_LISTS = _table("""
    --cap-add --cap-drop --security-opt --device:devices --device-cgroup-rule:device_cgroup_rules
    --group-add --sysctl:sysctls --tmpfs --publish,-p:ports --add-host:extra_hosts
    --link:external_links --annotation:annotations --label,-l:labels
""")
_OTHERS = """
    --volume -v --mount --volumes-from --gpus --log-driver --log-opt --ulimit --env -e --secret
    --storage-opt
"""

# These bear on no property, or the probe sees all that they do.
_PLAIN_SWITCHES = """
    --interactive -i --tty -t --rm --quiet -q --no-healthcheck --sig-proxy --disable-content-trust
    --replace --no-hosts --read-only-tmpfs --unsetenv-all --http-proxy --env-host
"""
_PLAIN_VALUES = """
    --name --workdir -w --entrypoint --hostname -h --domainname --platform --pull --attach -a
    --detach-keys --cidfile --stop-signal --stop-timeout --timeout --env-file --unsetenv --expose
    --dns --dns-option --dns-opt --dns-search --ip --ip6 --mac-address --network-alias --net-alias
    --health-cmd --health-interval --health-retries --health-timeout --health-start-period
    --health-start-interval --cpu-shares -c --cpuset-mems --memory-reservation --memory-swappiness
    --blkio-weight --device-read-bps --device-read-iops --device-write-bps --device-write-iops
    --umask --tz
"""
_ALL_SWITCHES = {*_SWITCHES, *_PLAIN_SWITCHES.split(), "--publish-all", "-P"}
_TAKE_A_VALUE = {*_VALUES, *_LISTS, *_OTHERS.split(), *_PLAIN_VALUES.split()}
UNDERSTOOD = frozenset(_ALL_SWITCHES | _TAKE_A_VALUE)

# Before `run`.
_GLOBAL_SWITCHES = {"--debug", "-D", "--tls", "--tlsverify", "--remote", "-r"}
_GLOBAL_PLAIN = {"--debug", "-D", "--log-level", "-l", "--tls", "--tlsverify"}
_GLOBAL_PLAIN |= {"--tlscacert", "--tlscert", "--tlskey"}
_CHOOSE_THE_ENGINE = {"--host", "-H", "--context", "-c", "--config", "--remote", "-r", "--url"}
_CHOOSE_THE_ENGINE |= {"--connection", "--address", "-a", "--namespace", "-n"}
_ENGINE_VARIABLES = ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST", "CONTAINER_CONNECTION")

_MOUNT_FIELDS = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}
_TMPFS_FIELDS = ("tmpfs-size", "tmpfs-mode", "consistency", "volume-nocopy", "volume-label")
_FALSE = ("false", "0", "f")

type Document = dict[str, object]
SERVICE = "the-sandbox"


@dataclass
class Run:
    """What a `run` command asks for."""

    engine: str
    image: str | None = None
    """None if an unknown flag leaves it unclear which word that is."""
    is_default_engine: bool = True
    """Whether it runs on the engine that the caller's own environment names."""
    documents: list[tuple[str, Document]] = field(default_factory=list)
    """Each flag's name, with a Compose document that asks for the same."""
    unknown: list[str] = field(default_factory=list)
    """The names of the flags that are not understood. Their values may be secret."""


def read_run(words: Sequence[str], environment: Mapping[str, str]) -> Run | None:
    """None if the prefix is no `run` command of an engine."""
    for index, word in enumerate(words):
        if (engine := os.path.basename(word)) not in _ENGINES:
            continue
        run = Run(engine, is_default_engine=_keeps_the_engine(words[:index], environment))
        rest = list(words[index + 1 :])
        _read_global_flags(run, rest, environment)
        for command in (["run"], ["container", "run"]):
            if rest[: len(command)] == command:
                _read_flags(run, rest[len(command) :])
                return run
    return None


def _keeps_the_engine(before: Sequence[str], environment: Mapping[str, str]) -> bool:
    pairs = (word.partition("=") for word in before)
    if any(name in _ENGINE_VARIABLES and environment.get(name) != text for name, _, text in pairs):
        return False
    return all(map(_LAUNCHERS.fullmatch, before))


def _read_global_flags(run: Run, rest: list[str], environment: Mapping[str, str]) -> None:
    while rest and rest[0].startswith("-"):
        flag, equals, value = rest.pop(0).partition("=")
        if not equals and flag not in _GLOBAL_SWITCHES and rest and rest[0] != "run":
            value = rest.pop(0)
        if flag in _CHOOSE_THE_ENGINE:
            run.is_default_engine &= value == environment.get("DOCKER_HOST")
        elif flag == "--runtime":
            run.documents.append((flag, _service(runtime=value)))
        elif flag not in _GLOBAL_PLAIN:
            run.unknown.append(flag)


def _read_flags(run: Run, rest: list[str]) -> None:
    is_clear = True
    while rest and rest[0].startswith("-"):
        if (word := rest.pop(0)) == "--":
            break
        for flag, value in _split(word):
            if flag not in _ALL_SWITCHES and value is None:
                is_known = flag in _TAKE_A_VALUE
                # The last word is the image, so an unknown flag before it has no value.
                has_value = len(rest) > 1 and not rest[0].startswith("-")
                is_clear &= is_known or not has_value
                value = rest.pop(0) if rest and (is_known or has_value) else None
            try:
                run.documents += [(flag, each) for each in _documents(flag, value)]
            except LookupError:
                run.unknown.append(flag)
    if rest and is_clear:
        run.image = rest[0]
        run.documents.append(("the command", _service(command=rest[1:])))


def _split(word: str) -> Iterator[tuple[str, str | None]]:
    """As `-itv/a:/b` is three flags, of which the last has its value with it."""
    if word.startswith("--"):
        flag, equals, value = word.partition("=")
        yield flag, value if equals else None
        return
    for index, letter in enumerate(word[1:], 2):
        if f"-{letter}" in _ALL_SWITCHES and word[index : index + 1] != "=":
            yield f"-{letter}", None
        else:
            yield f"-{letter}", word[index:].removeprefix("=") if word[index:] else None
            return


def _service(**settings: object) -> Document:
    return {"services": {SERVICE: settings}}


def _documents(flag: str, value: str | None) -> Iterator[Document]:
    """Raises `LookupError` for a flag or a value that is not understood."""
    text, is_on = value or "", (value or "").lower() not in _FALSE
    name, _, setting = text.partition("=")
    if flag in _SWITCHES:
        yield _service(**{_SWITCHES[flag]: is_on})
    elif flag in ("--publish-all", "-P"):
        yield _service(ports=["1-65535"] * is_on)
    elif flag in ("--network", "--net"):
        # Where any other leads is for the probe and its witnesses to show.
        if text == "host" or text.startswith(("container:", "ns:")):
            yield _service(network_mode=text.replace("ns:", "container:", text.startswith("ns:")))
    elif flag == "--userns" and re.fullmatch(r"(auto|keep-id|nomap)(:.*)?", text):
        yield _service(userns_mode="private")  # Podman's ways to map one of its own.
    elif flag == "--storage-opt":
        yield _service(storage_opt={name: setting})
    elif flag in _VALUES:
        yield _service(**{_VALUES[flag]: text})
    elif flag in _LISTS:
        profile = re.fullmatch(r"seccomp[:=](?!unconfined$|builtin$)(.+)", text)
        text = f"seccomp={os.path.abspath(profile[1])}" if profile else text
        yield _service(**{_LISTS[flag]: text.split(",") if flag.startswith("--cap") else [text]})
    elif flag in ("--volume", "-v"):
        yield _volume(text)
    elif flag == "--mount":
        yield _mount(text)
    elif flag == "--volumes-from":
        yield _service(volumes_from=[f"container:{text}"])
    elif flag == "--gpus":
        yield _service(gpus="all")
    elif flag == "--log-driver":
        yield _service(logging={"driver": text})
    elif flag == "--log-opt":
        yield _service(logging={"options": {name: setting}})
    elif flag == "--ulimit":
        yield _service(ulimits={name: setting.rpartition(":")[2]})
    elif flag == "--secret":
        name = text.partition(",")[0].removeprefix("source=")
        yield _service(secrets=[name]) | {"secrets": {name: {"external": True}}}
    elif flag in ("--env", "-e"):
        yield _service(environment=[text])
    elif flag not in (*_PLAIN_SWITCHES.split(), *_PLAIN_VALUES.split()):
        raise LookupError(flag)


def _volume(text: str) -> Document:
    source, colon, rest = text.partition(":")
    if not colon:
        return _service(volumes=[text])
    if source.startswith((".", "/")):
        return _service(volumes=[f"{os.path.abspath(source)}:{rest}"])
    return _service(volumes=[text]) | {"volumes": {source: {}}}


def _mount(text: str) -> Document:
    mount: dict[str, object] = {"type": "volume"}
    options: dict[str, str] = {}
    volume: dict[str, object] = {"driver_opts": options}
    for each in next(csv.reader([text]), []):
        name, _, value = each.partition("=")
        name = _MOUNT_FIELDS.get(name.lower(), name.lower())
        if name in ("type", "source", "target"):
            mount[name] = value
        elif name == "readonly":
            mount["read_only"] = value.lower() not in _FALSE
        elif name == "bind-propagation":
            mount["bind"] = {"propagation": value}
        elif name == "volume-driver":
            volume["driver"] = value
        elif name == "volume-opt":
            options.update([value.partition("=")[::2]])
        elif name not in _TMPFS_FIELDS:
            raise LookupError(name)
    if mount["type"] == "bind":
        mount["source"] = os.path.abspath(str(mount["source"]))
    elif mount["type"] == "volume" and (mount.get("source") or options or "driver" in volume):
        name = str(mount.setdefault("source", "anonymous"))
        return _service(volumes=[mount]) | {"volumes": {name: volume}}
    return _service(volumes=[mount])
