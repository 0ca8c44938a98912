"""Declares every key of a task, a ceiling and the user's alarms file.

The readers know only these keys, and the JSON Schemas and the reference are made from them. To add
a key, declare it here, read it in its section's reader, and run `make docs`. Error messages list
keys and choices in the order in which they stand here.
"""

from dataclasses import dataclass
from enum import Enum, auto

from tightbox.netpolicy.agents import profile
from tightbox.netpolicy.backends import BACKENDS
from tightbox.netpolicy.ceiling import TIERS
from tightbox.netpolicy.credentials import CredentialKind
from tightbox.netpolicy.decision import OnDeny
from tightbox.netpolicy.reactions import Pattern
from tightbox.netpolicy.rules import OnLeak, PresetName, Protocol
from tightbox.netpolicy.severity import Severity
from tightbox.system.layout import NAME_POOL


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
    "time": Key(AMOUNT, "The run ends after this duration, such as `10m`.", "1h"),
    "cpus": Key(AMOUNT, "The workload may use this many CPUs, from 0.01 (`10m`) to 8192.", 4),
    "memory": Key(AMOUNT, "The workload may use this much memory, from `16MiB` up.", "4GiB"),
    "disk": Key(
        AMOUNT,
        "The workload may write this much, from `1MiB` up. On disk the default is `32GiB`.",
        "4GiB",
    ),
    "processes": Key(PROCESSES, "At most this many processes and threads may exist.", 2048),
    "output": Key(
        AMOUNT,
        "A command may print this much. The default is `32MiB` for the Python API's commands,"
        " and otherwise `4GiB`.",
    ),
}
SANDBOX_LIMITS = LIMITS | {
    "artifacts": Key(AMOUNT, "Artifacts are kept up to this total size.", "256MiB")
}
GRADER_LIMITS = LIMITS | {"time": Key(AMOUNT, "Grading ends after this duration.", "10m")}
MOUNT = {
    "source": Key(TEXT, "This folder or regular file of the host is mounted.", required=True),
    "target": Key(TEXT, "The mount appears at this absolute path.", required=True),
    "writable": Key(FLAG, "If true, writes reach the host and outlast the trial.", False),
}
SERVICE = {
    "run": Key(TEXT, "This command starts the service.", required=True, short=True),
    "ready": Key(TEXT, "This command succeeds once the service is usable."),
    "user": Key(TEXT, "This user replaces `sandbox.user`."),
    "timeout": Key(AMOUNT, "The service has this long to become ready.", "60s"),
}
SANDBOX = {
    "backend": Key(tuple(BACKENDS), "This backend builds the sandbox.", "native"),
    "workspace": Key(TEXT, "A throw-away copy of this folder appears in the workspace."),
    "workdir": Key(
        TEXT,
        "The workspace is this folder inside. The default is `/workspace`, or an image's `WORKDIR` "
        "if the task gives no `workspace`.",
    ),
    "user": Key(TEXT, "Commands run as this user. The default is an image's `USER`, or `root`."),
    "env": Key(
        VARIABLES,
        "These variables are set, from a mapping or a list of `NAME=value`. None of yours is "
        "inherited.",
    ),
    "mounts": Key([MOUNT], "These host paths appear inside."),
    "limits": Key(SANDBOX_LIMITS, "These limits bound the trial's resources."),
    "storage": Key(
        ("disk", "memory"),
        "The default is `disk` with an image or a `limits.disk` over `4GiB`. What the workload "
        "writes is kept here.",
    ),
    "sudo": Key(FLAG, "If true, set-id programs such as `sudo` work inside.", False),
    "rootfs": Key(TEXT, "This folder or tar file replaces the host's system (native only)."),
    "tools": Key([TEXT], "These programs on your `PATH` appear inside (native only)."),
    "services": Key([SERVICE], "These services start inside, before the agent."),
    "image": Key(TEXT, "The image to run: a registry's, `oci:FOLDER` or `docker-archive:FILE`."),
    "build": Key(TEXT, "This folder's Dockerfile is built instead, under the rules of `setup`."),
    "runtime": Key(("runc", "runsc"), "Docker uses this runtime (`runsc` is gVisor).", "runc"),
}

# The network.

BUDGET = {
    "requests": Key(range(1, 1_000_000_000), "At most this many requests may be sent."),
    "rate": Key(
        TEXT, "Requests may not exceed this rate, such as `10/s`, `5/30s` or `100 per minute`."
    ),
    "bytes_sent": Key(AMOUNT, "At most this many bytes may be sent."),
}
FAULT_STATUSES = range(400, 600)
FAULT = {
    "delay": Key([AMOUNT], "Requests wait this duration, or between two durations."),
    "status": Key(FAULT_STATUSES, "Requests get this status."),
    "reset": Key(FLAG, "If true, the connection is reset."),
    "cut": Key(TEXT, "Responses break off at this size, or halfway if `true`."),
    "rate": Key(AMOUNT, "This share of requests is affected.", "100%"),
}
_PORTS = Key([AMOUNT], "These ports match. The default is 80 and 443, or all in a deny rule.")
_METHODS = Key([TEXT], "Only these methods match. `GET` excludes `HEAD`.")
_PATHS = Key([TEXT], "Only these path patterns match, such as `/v1/**`.")
_RULE = {
    "host": Key(
        TEXT,
        'The rule covers this host: a name, an address, or a wildcard such as `"*.example.com"`.',
        required=True,
        short=True,
    ),
    **dict.fromkeys(("ports", "port"), _PORTS),
    **dict.fromkeys(("methods", "method"), _METHODS),
    **dict.fromkeys(("paths", "path"), _PATHS),
}
ALLOW_RULE = _RULE | {
    "addresses": Key([TEXT], "The host may resolve into these non-public ranges."),
    "on_leak": Key(
        tuple(OnLeak),
        "A leak has this effect, which under `model-api` defaults to `pass`.",
        "block",
    ),
    "protocol": Key(tuple(Protocol), "The rule allows this protocol.", "http"),
    "budget": Key(BUDGET, "This budget bounds the rule's traffic."),
    "ask": Key(FLAG, "If true, each request waits for a person's approval.", False),
    "faults": Key([FAULT], "These faults are injected into matching requests."),
    "preset": Key(tuple(PresetName), "This preset takes the place of `methods` and `paths`."),
    "repos": Key([TEXT], "`git-fetch` allows these repositories."),
    "tools": Key([TEXT], "`model-api` allows these hosted tools."),
    "deny_packages": Key([TEXT], "A registry preset refuses these packages."),
}
DENY_RULE = _RULE | {"severity": Key(tuple(Severity), "Refusals have this severity.", "high")}
UPSTREAM = {
    "extra_ca": Key(TEXT, "The proxy also trusts the authorities in this PEM or DER file."),
    "proxy": Key(TEXT, "Traffic passes this HTTP proxy, written `host:port` with no login."),
    "proxy_auth_from_env": Key(TEXT, "This variable of yours holds that proxy's `user:password`."),
    "resolve": Key(("local", "proxy"), "This side resolves names and checks addresses.", "local"),
}
NETWORK = {
    "allow": Key([ALLOW_RULE], "Only what these rules match may leave."),
    "deny": Key([DENY_RULE], "What these rules match never leaves."),
    "open": Key(FLAG, "If true, every public host that no rule or mock names is allowed.", False),
    "on_deny": Key(tuple(OnDeny), "Refusals get a 403, or look like no network.", "explain"),
    "upstream": Key(UPSTREAM, "These settings say how the proxy reaches servers."),
    "budget": Key(BUDGET, "This budget bounds the whole trial."),
    "idle_timeout": Key(AMOUNT, "A connection may be silent this long.", "30m"),
    "synthetic_range": Key(
        TEXT, "Names resolve inside to addresses of this range.", str(NAME_POOL)
    ),
    "ask_timeout": Key(AMOUNT, "A request awaits approval this long.", "5m"),
}
CREDENTIAL = {
    "name": Key(TEXT, "Events call the credential by this name.", required=True),
    "kind": Key(
        tuple(CredentialKind), "The credential looks like one of this kind.", required=True
    ),
    "env": Key(TEXT, "The credential is planted in this variable."),
    "file": Key(
        TEXT,
        "It is planted in this file, whose path is absolute, under `~/`, or relative to "
        "the workspace.",
    ),
    "use_at": Key([TEXT], "These hosts may receive the credential as a login."),
    "real_from_env": Key(
        TEXT, "The proxy sends those hosts the real key from this variable of yours instead."
    ),
}

# Mocks and recordings.

REPLY = {
    "status": Key(range(200, 600), "The reply has this status.", 200),
    "headers": Key(PAIRS, "The reply has these headers."),
    "json": Key(JSON, "The reply is this value, as JSON."),
    "body": Key(TEXT, "The reply is this text."),
    "file": Key(TEXT, "The reply is this file's content."),
}
EVENT = {
    "data": Key(TEXT, "The event carries this text.", short=True),
    "json": Key(JSON, "The event carries this value, as JSON."),
    "event": Key(TEXT, "The event has this type."),
    "id": Key(TEXT, "The event has this id."),
    "delay": Key(AMOUNT, "The event is sent after this delay."),
}
COLLECTION = {
    "name": Key(
        TEXT, "The collection has this name, instead of the path's last segment.", short=True
    ),
    "items": Key([JSON], "The collection starts with these objects."),
    "file": Key(TEXT, "The collection starts with the objects in this JSON file."),
    "id_field": Key(TEXT, "This field identifies items.", "id"),
}
HANDLER = {
    "run": Key(
        TEXT,
        "This `file.py:function` runs on the host and computes the reply.",
        required=True,
        short=True,
    ),
    "timeout": Key(AMOUNT, "A call may take this long.", "10s"),
}
MATCH = {
    "query": Key(PAIRS, "The query must have these parameters."),
    "headers": Key(PAIRS, "The request must have these headers."),
    "json": Key(JSON, "The JSON body must include this value."),
}
MOCK = {
    "host": Key(TEXT, "The mock answers for this host.", required=True),
    **pick(_RULE, "port", "ports"),
    "method": Key(TEXT, "Only this method matches."),
    "path": Key(TEXT, "Only this path pattern matches."),
    **REPLY,
    "template": Key(TEXT, "The reply is rendered from this Jinja template."),
    "events": Key([EVENT], "The mock streams these server-sent events."),
    "sequence": Key([REPLY], "The mock sends these replies in turn."),
    "collection": Key(COLLECTION, "The mock serves this REST collection."),
    "handler": Key(HANDLER, "The mock calls this Python function."),
    "forward": Key(TEXT, "Your server at this loopback `address:port` answers."),
    "match": Key(MATCH, "Requests must meet these conditions."),
    "require_credential": Key(TEXT, "Requests without this credential get 401."),
    **pick(ALLOW_RULE, "ask", "faults"),
}
REPLAY = {
    "file": Key(TEXT, "This HAR file answers for every server.", required=True, short=True),
    "ignore_query": Key([TEXT], "These query parameters are ignored when requests are matched."),
    "ignore_body": Key(FLAG, "If true, bodies are ignored when requests are matched.", False),
}

# Alarms.

RESPONSE = {
    "action": Key(("cut", "pause", "kill"), "The response does this to the trial.", required=True),
    "severity": Key(("high", "critical"), "Only alarms of at least this severity count.", "high"),
    "count": Key(range(1, 100_000_001), "The response acts after this many alarms.", 1),
    "pattern": Key(tuple(Pattern), "Only alarms of this pattern count."),
    "hold": Key(AMOUNT, "A pause lasts this long.", "1h"),
}
PATTERNS = {
    "host_scan": Key(TEXT, "This many refused hosts make a scan.", 20),
    "port_scan": Key(TEXT, "This many refused ports on one host make a scan.", 10),
    "dns_data": Key(TEXT, "This many encoded characters in DNS names count as data.", 120),
    "loop": Key(TEXT, "This many identical requests make a loop.", 200),
}
DESTINATIONS = {
    "webhook": Key(TEXT, "Alarms are posted to this URL."),
    "webhook_from_env": Key(TEXT, "This variable holds the webhook's URL."),
    "syslog": Key(TEXT, "Alarms go to the syslog server at this URL."),
    "file": Key(TEXT, "Alarms are appended to this file as JSON lines."),
    "apprise": Key(TEXT, "Alarms go to the chat service at this Apprise URL."),
    "apprise_from_env": Key(TEXT, "This variable holds the Apprise URL."),
}
SINK = DESTINATIONS | {
    "secret_from_env": Key(TEXT, "Webhooks are signed with the secret in this variable."),
    "extra_ca": Key(TEXT, "The sink's certificate may also come from this file's authorities."),
    "format": Key(("tightbox", "ocsf"), "Messages have this format.", "tightbox"),
    "min_severity": Key(tuple(Severity), "Events of at least this severity are sent.", "high"),
    "heartbeat": Key(AMOUNT, "A heartbeat is sent this often."),
}

# The files.

VERSIONS = ("1", "1.0")
SETUP = {
    "run": Key(
        [TEXT],
        "These commands build the baseline, once. A task that builds may leave them out.",
        short=True,
    ),
    **pick(NETWORK, "allow", "deny", "open"),
    "user": Key(TEXT, "This user replaces `sandbox.user`."),
    "limits": Key(LIMITS, "These limits are its own, and inherit nothing."),
}
GRADER = {
    "run": Key(TEXT, "This command scores the trial.", required=True, short=True),
    "source": Key(TEXT, "Only the grader sees this folder, at `/grader`."),
    "score": Key(
        ("printed", "exit-code"),
        "The score is taken from what the grader prints, or from its exit code.",
        "printed",
    ),
    "sees": Key(
        ("workspace", "machine"),
        "The grader gets a copy of the agent's workspace, or of all its files.",
        "workspace",
    ),
    "limits": Key(GRADER_LIMITS, "These limits are its own, and inherit nothing."),
}
WAIVER = {
    "finding": Key(TEXT, "The waiver accepts the finding with this whole id.", required=True),
    "reason": Key(TEXT, "This text says why the risk is accepted.", required=True),
    "owner": Key(TEXT, "This person answers for the waiver.", required=True),
    "expires": Key(TEXT, "The waiver lapses after this date.", required=True),
}
TASK = {
    "version": Key(VERSIONS, "The file uses this version of the format.", required=True),
    "name": Key(TEXT, "This names the task. The default is the file's stem."),
    "agent": Key(profile.NAMES, "The sandbox gets the settings that this agent program needs."),
    "sandbox": Key(SANDBOX, "This section says what the sandbox holds."),
    "network": Key(NETWORK, "This section says what the sandbox may reach."),
    "credentials": Key(
        [CREDENTIAL], "These canaries (fake credentials) are planted and watched for."
    ),
    "mocks": Key([MOCK], "The proxy answers these requests itself."),
    "replay": Key(REPLAY, "This recording replaces the network."),
    "production": Key([TEXT], "These hosts, ranges and paths must be out of reach."),
    "setup": Key(SETUP, "This prepares the baseline."),
    "artifacts": Key([TEXT], "Files that match these patterns are kept."),
    "grader": Key(GRADER, "This scores the trial in a separate sandbox."),
    "responses": Key([RESPONSE], "These responses act on a trial that raises alarms."),
    "patterns": Key(PATTERNS, "These thresholds, from 2 to 5000 or `off`, raise alarms."),
    "alarms": Key([SINK], "These sinks receive alarms."),
    "waivers": Key([WAIVER], "Each waiver accepts one finding, unless a ceiling is in force."),
}
ALARMS_FILE = pick(TASK, "version", "alarms")

MOUNT_GRANT = {
    "source": Key(
        TEXT, "A task's mount must come from beneath this host path.", required=True, short=True
    ),
    "target": Key(TEXT, "The mount must appear beneath this path."),
    "writable": Key(FLAG, "If true, the mount may be writable.", False),
}
SECRET_GRANT = {
    "real_from_env": Key(TEXT, "A task may use the real key in this variable.", required=True),
    "use_at": Key([TEXT], "Only these hosts may receive that key.", required=True),
}
SCOPED_WAIVER = WAIVER | {
    "tasks": Key(
        [TEXT], "The waiver is only for task or Compose files whose paths match these patterns."
    )
}
_MOUNT_GRANTS = Key([MOUNT_GRANT], "Tasks may have these mounts.")
_MAXIMA = {
    name: Key(key.form, f"A task's limit on {name}, stated or by default, may be at most this.")
    for name, key in SANDBOX_LIMITS.items()
}
_OTHER_MAXIMA = Key(pick(_MAXIMA, *LIMITS), "These replace the maxima of `sandbox.limits`.")
_SANDBOX_GRANTS = {
    "mounts": _MOUNT_GRANTS,
    **dict.fromkeys(
        ("workspace", "rootfs"),
        Key([TEXT], "A task may take this folder from beneath these paths too."),
    ),
    "tools": Key([TEXT], "Tasks may have these tools."),
    "tier": Key(TIERS, "A sandbox must have this tier or a stronger one."),
    "runtime": Key(("runc", "runsc"), "As `tier`, where `runsc` is `gvisor`."),
    "image": Key([TEXT], "A sandbox must run an image that matches one of these patterns."),
    "sudo": Key(FLAG, "If true, a task may set `sandbox.sudo`.", False),
    "build": Key(FLAG, "If true, a task may build its image.", False),
    "limits": Key(_MAXIMA, "A task's limits may not exceed these."),
}
_GRADER_GRANTS = {
    "source": Key([TEXT], "A grader may also lie in these paths."),
    "limits": _OTHER_MAXIMA,
}
_MOCK_GRANTS = {
    "files": Key([TEXT], "Mock files and recordings may also lie in these paths."),
    "handlers": Key([TEXT], "Handlers must lie in these paths."),
    "forward": Key([TEXT], "Mocks may forward to these servers."),
}
CERTIFICATES = {
    "required": Key(FLAG, "Every trial must have a certificate, and stay certified.", False),
    "keys": Key([TEXT], "Only the public keys in these files or folders may sign certificates."),
    "revoked": Key([TEXT], "These files list the ids of revoked keys and certificates."),
}
CEILING = {
    **pick(TASK, "version"),
    "network": Key(
        pick(NETWORK, "allow", "deny", "open", "budget", "upstream"),
        "A task's network settings may not exceed these.",
    ),
    "setup": Key(
        pick(SETUP, "allow", "deny", "open") | {"limits": _OTHER_MAXIMA},
        "The rules and limits of a task's `setup` may not exceed these.",
    ),
    "mounts": _MOUNT_GRANTS,
    "sandbox": Key(_SANDBOX_GRANTS, "This section bounds a task's sandbox."),
    "grader": Key(_GRADER_GRANTS, "This section bounds a task's grader."),
    "mocks": Key(_MOCK_GRANTS, "Mocks may take these from the host."),
    "credentials": Key([SECRET_GRANT], "Tasks may use these real credentials."),
    **pick(TASK, "production"),
    "certificates": Key(CERTIFICATES, "These settings govern certificates."),
    "shared": Key([TEXT], "Other trials or the public can read what these hosts store."),
    "alarms": Key([SINK], "These sinks receive the alarms of every trial."),
    "waivers": Key([SCOPED_WAIVER], "Each waiver accepts one audit finding."),
}
