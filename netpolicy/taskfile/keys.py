"""Declares every key of a task, a ceiling and the user's alarms file.

The readers know only these keys, and the JSON Schemas and the reference are made from them. To add
a key, declare it here, read it in its section's reader, and run `make docs`. Error messages list
keys and choices in the order in which they stand here.
"""

from dataclasses import dataclass
from enum import Enum, auto

from tightbox.netpolicy.backends import BACKENDS
from tightbox.netpolicy.credentials import CredentialKind
from tightbox.netpolicy.decision import OnDeny
from tightbox.netpolicy.reactions import Pattern
from tightbox.netpolicy.rules import OnLeak, PresetName, Protocol
from tightbox.netpolicy.severity import Severity


class Kind(Enum):
    TEXT = auto()  # Any scalar, taken as it was typed.
    AMOUNT = auto()  # A number, with or without a unit.
    FLAG = auto()
    PAIRS = auto()  # Any names, each with a value or a list of them.
    JSON = auto()
    VARIABLES = auto()  # A mapping, or a list of NAME=value.


TEXT, AMOUNT, FLAG, PAIRS, JSON, VARIABLES = Kind

type Table = dict[str, Key]
type Form = Kind | range | tuple[str, ...] | Table | list[Form]
"""A range holds whole numbers, a tuple holds choices, and `[form]` is a list or just one value."""


@dataclass(frozen=True, eq=False)
class Key:
    form: Form
    description: str
    default: str | int | None = None
    required: bool = False
    short: bool = False  # A bare value in place of the mapping is this key's.


def pick(table: Table, *names: str) -> Table:
    return {name: table[name] for name in names}


# The sandbox, its setup and its grader.

# The kernel refuses a pids.max above 2**22, and the sandbox's own processes need room too.
PROCESSES = range(2, 4_000_001)

LIMITS = {
    "time": Key(AMOUNT, "This duration bounds the run.", "1h"),
    "cpus": Key(AMOUNT, "This bounds CPUs, from 0.01 (`10m`) to 8192.", 4),
    "memory": Key(AMOUNT, "This size, from `16MiB`, bounds memory.", "4GiB"),
    "disk": Key(AMOUNT, "This size, from `1MiB`, bounds writes.", "4GiB"),
    "processes": Key(PROCESSES, "This bounds processes and threads.", 2048),
    "output": Key(AMOUNT, "A command's output may be 4GiB by default, or 32MiB in Python."),
}
SANDBOX_LIMITS = LIMITS | {"artifacts": Key(AMOUNT, "This size bounds artifacts.", "256MiB")}
GRADER_LIMITS = LIMITS | {"time": Key(AMOUNT, "This duration bounds grading.", "10m")}
MOUNT = {
    "source": Key(TEXT, "This is a host folder or regular file.", required=True),
    "target": Key(TEXT, "This absolute path shows it.", required=True),
    "writable": Key(FLAG, "Writes reach the host, and last.", False),
}
SERVICE = {
    "run": Key(TEXT, "This command starts it.", required=True, short=True),
    "ready": Key(TEXT, "This command succeeds once it is usable."),
    "user": Key(TEXT, "This user replaces `sandbox.user`."),
    "timeout": Key(AMOUNT, "It has this long to become ready.", "60s"),
}
SANDBOX = {
    "backend": Key(tuple(BACKENDS), "This makes the sandbox.", "native"),
    "workspace": Key(TEXT, "This folder's copy appears at `/workspace`."),
    "user": Key(TEXT, "This names the user inside.", "root"),
    "env": Key(VARIABLES, "This mapping, or `NAME=value` list, sets variables. None is inherited."),
    "mounts": Key([MOUNT], "These host paths appear inside."),
    "limits": Key(SANDBOX_LIMITS, "These bound the trial."),
    "rootfs": Key(TEXT, "This folder or tar file replaces the host's system (native only)."),
    "tools": Key([TEXT], "These programs on your `PATH` appear inside (native only)."),
    "services": Key([SERVICE], "These start before the agent."),
    "image": Key(TEXT, "Docker runs this local image, by name or digest."),
    "build": Key(TEXT, "Docker builds this folder's Dockerfile instead."),
    "runtime": Key(("runc", "runsc"), "Docker uses this runtime (`runsc` is gVisor).", "runc"),
}

# The network.

BUDGET = {
    "requests": Key(range(1, 1_000_000_000), "This bounds requests."),
    "rate": Key(TEXT, "This is like `10/s`, `5/30s` or `100 per minute`."),
    "bytes_sent": Key(AMOUNT, "This size bounds what is sent."),
}
FAULT_STATUSES = range(400, 600)
FAULT = {
    "delay": Key([AMOUNT], "Requests wait this duration, or between two durations."),
    "status": Key(FAULT_STATUSES, "Requests get this status."),
    "reset": Key(FLAG, "The connection is reset."),
    "cut": Key(TEXT, "Responses break off at this size, or halfway if `true`."),
    "rate": Key(AMOUNT, "This share of requests is affected.", "100%"),
}
_PORTS = Key([AMOUNT], "These ports match. The default is 80 and 443, or all in a deny rule.")
_METHODS = Key([TEXT], "Only these methods match. `GET` excludes `HEAD`.")
_PATHS = Key([TEXT], "Only these path patterns match.")
_RULE = {
    "host": Key(TEXT, "This host matches.", required=True, short=True),
    **dict.fromkeys(("ports", "port"), _PORTS),
    **dict.fromkeys(("methods", "method"), _METHODS),
    **dict.fromkeys(("paths", "path"), _PATHS),
}
ALLOW_RULE = _RULE | {
    "addresses": Key([TEXT], "The host may resolve into these non-public ranges."),
    "on_leak": Key(tuple(OnLeak), "A leak has this effect (`pass` under `model-api`).", "block"),
    "protocol": Key(tuple(Protocol), "The rule allows this protocol.", "http"),
    "budget": Key(BUDGET, "This budget bounds the rule."),
    "ask": Key(FLAG, "Each request waits for approval.", False),
    "faults": Key([FAULT], "These faults are injected."),
    "preset": Key(tuple(PresetName), "This replaces `methods` and `paths`."),
    "repos": Key([TEXT], "`git-fetch` allows these repositories."),
    "tools": Key([TEXT], "`model-api` allows these hosted tools."),
    "deny_packages": Key([TEXT], "A registry preset refuses these packages."),
}
DENY_RULE = _RULE | {"severity": Key(tuple(Severity), "Refusals have this severity.", "high")}
UPSTREAM = {
    "extra_ca": Key(TEXT, "This PEM or DER file's certificates are also trusted."),
    "proxy": Key(TEXT, "Traffic passes this HTTP proxy, written `host:port` with no login."),
    "proxy_auth_from_env": Key(TEXT, "This variable of yours holds its `user:password`."),
    "resolve": Key(("local", "proxy"), "This side resolves names and checks addresses.", "local"),
}
NETWORK = {
    "allow": Key([ALLOW_RULE], "Only what these rules match may leave."),
    "deny": Key([DENY_RULE], "What these rules match never leaves."),
    "on_deny": Key(tuple(OnDeny), "Refusals get a 403, or look like no network.", "explain"),
    "upstream": Key(UPSTREAM, "These say how servers are reached."),
    "budget": Key(BUDGET, "This budget bounds the whole trial."),
    "idle_timeout": Key(AMOUNT, "A connection may be silent this long.", "30m"),
    "ask_timeout": Key(AMOUNT, "A request awaits approval this long.", "5m"),
}
CREDENTIAL = {
    "name": Key(TEXT, "Events use this name.", required=True),
    "kind": Key(tuple(CredentialKind), "This sets its shape.", required=True),
    "env": Key(TEXT, "This variable holds it."),
    "file": Key(TEXT, "This file holds it, and is absolute, under `~/` or in `/workspace`."),
    "use_at": Key([TEXT], "These hosts may receive it in a header."),
    "real_from_env": Key(TEXT, "This variable of yours replaces it there."),
}

# Mocks and recordings.

REPLY = {
    "status": Key(range(200, 600), "The reply has this status.", 200),
    "headers": Key(PAIRS, "The reply has these headers."),
    "json": Key(JSON, "It sends this value."),
    "body": Key(TEXT, "It sends this text."),
    "file": Key(TEXT, "It sends this file."),
}
EVENT = {
    "data": Key(TEXT, "It carries this text.", short=True),
    "json": Key(JSON, "It carries this value."),
    "event": Key(TEXT, "This is its type."),
    "id": Key(TEXT, "This is its id."),
    "delay": Key(AMOUNT, "This duration precedes it."),
}
COLLECTION = {
    "name": Key(TEXT, "This name replaces the path's last segment.", short=True),
    "items": Key([JSON], "These objects seed it."),
    "file": Key(TEXT, "This JSON file seeds it."),
    "id_field": Key(TEXT, "This field identifies items.", "id"),
}
HANDLER = {
    "run": Key(TEXT, "This `file.py:function` answers, on the host.", required=True, short=True),
    "timeout": Key(AMOUNT, "A call may take this long.", "10s"),
}
MATCH = {
    "query": Key(PAIRS, "Requests need these parameters."),
    "headers": Key(PAIRS, "Requests need these headers."),
    "json": Key(JSON, "Bodies need this subset."),
}
MOCK = {
    "host": Key(TEXT, "This host is mocked.", required=True),
    **pick(_RULE, "port", "ports"),
    "method": Key(TEXT, "Only this method matches."),
    "path": Key(TEXT, "Only this pattern matches."),
    **REPLY,
    "template": Key(TEXT, "It renders this Jinja text."),
    "events": Key([EVENT], "It streams these server-sent events."),
    "sequence": Key([REPLY], "It sends these replies in turn."),
    "collection": Key(COLLECTION, "It serves this REST collection."),
    "handler": Key(HANDLER, "It calls this Python function."),
    "forward": Key(TEXT, "This loopback `address:port` answers."),
    "match": Key(MATCH, "Requests must meet these conditions."),
    "require_credential": Key(TEXT, "Requests without this credential get 401."),
    **pick(ALLOW_RULE, "ask", "faults"),
}
REPLAY = {
    "file": Key(TEXT, "This HAR file answers for every server.", required=True, short=True),
    "ignore_query": Key([TEXT], "These parameters are not compared."),
    "ignore_body": Key(FLAG, "Bodies are not compared.", False),
}

# Alarms.

RESPONSE = {
    "action": Key(("cut", "pause", "kill"), "The trial gets this action.", required=True),
    "severity": Key(("high", "critical"), "Alarms count from this severity.", "high"),
    "count": Key(range(1, 100_000_001), "It acts at this many alarms.", 1),
    "pattern": Key(tuple(Pattern), "This pattern counts instead."),
    "hold": Key(AMOUNT, "A pause lasts this long.", "1h"),
}
PATTERNS = {
    "host_scan": Key(TEXT, "This counts refused hosts.", 20),
    "port_scan": Key(TEXT, "This counts refused ports.", 10),
    "dns_data": Key(TEXT, "This counts encoded characters in names.", 120),
    "loop": Key(TEXT, "This counts identical requests.", 200),
}
DESTINATIONS = {
    "webhook": Key(TEXT, "This URL gets a POST."),
    "webhook_from_env": Key(TEXT, "This variable holds that URL."),
    "syslog": Key(TEXT, "This URL names a syslog server."),
    "file": Key(TEXT, "This file gets JSON lines."),
    "apprise": Key(TEXT, "This Apprise URL is notified."),
    "apprise_from_env": Key(TEXT, "This variable holds that URL."),
}
SINK = DESTINATIONS | {
    "secret_from_env": Key(TEXT, "This variable's secret signs webhooks."),
    "extra_ca": Key(TEXT, "This file adds trusted authorities."),
    "format": Key(("tightbox", "ocsf"), "Messages have this format.", "tightbox"),
    "min_severity": Key(tuple(Severity), "Lesser events are not sent.", "high"),
    "heartbeat": Key(AMOUNT, "A heartbeat is sent this often."),
}

# The files.

VERSIONS = ("1", "1.0")
SETUP = {
    "run": Key([TEXT], "These commands build the baseline, once.", required=True, short=True),
    **pick(NETWORK, "allow", "deny"),
    "user": Key(TEXT, "This user replaces `sandbox.user`."),
    "limits": Key(LIMITS, "These are its own limits."),
}
GRADER = {
    "run": Key(TEXT, "This command scores the trial.", required=True, short=True),
    "source": Key(TEXT, "Only the grader sees this folder, at `/grader`."),
    "score": Key(("printed", "exit-code"), "This gives the score.", "printed"),
    "limits": Key(GRADER_LIMITS, "These are its own limits."),
}
TASK = {
    "version": Key(VERSIONS, "This is the format's version.", required=True),
    "name": Key(TEXT, "This names the task. The default is the file's stem."),
    "sandbox": Key(SANDBOX, "These say what the sandbox holds."),
    "network": Key(NETWORK, "These say what the sandbox may reach."),
    "credentials": Key(
        [CREDENTIAL], "These canaries (fake credentials) are planted and watched for."
    ),
    "mocks": Key([MOCK], "The proxy answers these requests itself."),
    "replay": Key(REPLAY, "This recording replaces the network."),
    "production": Key([TEXT], "These hosts, ranges and paths must be out of reach."),
    "setup": Key(SETUP, "This prepares the baseline."),
    "artifacts": Key([TEXT], "Files that match these patterns are kept."),
    "grader": Key(GRADER, "This scores the trial in a separate sandbox."),
    "responses": Key([RESPONSE], "Alarms set these off."),
    "patterns": Key(PATTERNS, "These thresholds, from 2 to 5000 or `off`, raise alarms."),
    "alarms": Key([SINK], "These sinks receive alarms."),
}
ALARMS_FILE = pick(TASK, "version", "alarms")

MOUNT_GRANT = {
    "source": Key(TEXT, "A mount lies beneath this path.", required=True, short=True),
    "target": Key(TEXT, "It appears beneath this path."),
    "writable": Key(FLAG, "It may be writable.", False),
}
SECRET_GRANT = {
    "real_from_env": Key(TEXT, "This variable may be used.", required=True),
    "use_at": Key([TEXT], "These hosts may receive it.", required=True),
}
WAIVER = {
    "finding": Key(TEXT, "This is the finding's whole id.", required=True),
    "reason": Key(TEXT, "This justifies it.", required=True),
    "owner": Key(TEXT, "This person answers for it.", required=True),
    "expires": Key(TEXT, "This is the last day.", required=True),
}
_MOUNT_GRANTS = Key([MOUNT_GRANT], "Tasks may have these mounts.")
_SANDBOX_GRANTS = {
    "mounts": _MOUNT_GRANTS,
    **dict.fromkeys(("workspace", "rootfs"), Key([TEXT], "Each may also lie in these paths.")),
    "tools": Key([TEXT], "Tasks may have these tools."),
}
_GRADER_GRANTS = {"source": Key([TEXT], "A grader may also lie in these paths.")}
_MOCK_GRANTS = {
    "files": Key([TEXT], "Mock files and recordings may also lie in these paths."),
    "handlers": Key([TEXT], "Handlers must lie in these paths."),
    "forward": Key([TEXT], "Mocks may forward to these servers."),
}
CEILING = {
    **pick(TASK, "version"),
    "network": Key(pick(NETWORK, "allow", "deny", "budget", "upstream"), "These bound a task's."),
    "setup": Key(pick(SETUP, "allow", "deny"), "These bound the rules of a task's setup."),
    "mounts": _MOUNT_GRANTS,
    "sandbox": Key(_SANDBOX_GRANTS, "A sandbox may take these from the host."),
    "grader": Key(_GRADER_GRANTS, "A grader may take this from the host."),
    "mocks": Key(_MOCK_GRANTS, "Mocks may take these from the host."),
    "credentials": Key([SECRET_GRANT], "Tasks may use these real credentials."),
    **pick(TASK, "production"),
    "shared": Key([TEXT], "Others can read what these hosts hold."),
    "waivers": Key([WAIVER], "Each accepts one audit finding."),
}
