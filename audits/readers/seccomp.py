"""Compares a seccomp profile with the default of a current Docker engine, on amd64 and arm64."""

import json
import operator
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from tightbox.sandboxes.native.seccomp import ORDINARY_CALLS

_FURTHER_CALLS = """
    _llseek _newselect adjtimex arm_fadvise64_64 arm_sync_file_range breakpoint cacheflush
    clock_adjtime epoll_ctl_old epoll_wait_old fadvise64_64 fanotify_mark fstatat futex_requeue
    futex_wait futex_wake get_thread_area getxattrat io_pgetevents ipc listmount listxattrat
    memfd_secret mmap2 modify_ldt name_to_handle_at openat2 process_mrelease recv remap_file_pages
    removexattrat send set_thread_area set_tls setxattrat sigprocmask sigreturn socket socketcall
    socketpair statmount sync_file_range2 ugetrlimit uretprobe waitpid
"""
# The default allows these to a container that has the capability.
_BY_CAPABILITY = {
    "BPF": "bpf",
    "DAC_READ_SEARCH": "open_by_handle_at",
    "PERFMON": "perf_event_open",
    "SYS_ADMIN": """
        bpf clone clone3 fanotify_init fsconfig fsmount fsopen fspick lookup_dcookie mount
        mount_setattr move_mount open_tree perf_event_open quotactl quotactl_fd setdomainname
        sethostname setns syslog umount umount2 unshare lsm_get_self_attr lsm_list_modules
        lsm_set_self_attr
    """,
    "SYS_BOOT": "reboot",
    "SYS_CHROOT": "chroot",
    "SYS_MODULE": "delete_module finit_module init_module",
    "SYS_NICE": "set_mempolicy_home_node",
    "SYS_PACCT": "acct",
    "SYS_PTRACE": "kcmp pidfd_getfd process_madvise",
    "SYS_RAWIO": "ioperm iopl",
    "SYS_TIME": "clock_settime settimeofday stime",
    "SYS_TTY_CONFIG": "vhangup",
    "SYSLOG": "syslog",
}
_NEVER = """
    add_key io_uring_enter io_uring_register io_uring_setup kexec_file_load kexec_load keyctl
    migrate_pages move_pages pivot_root request_key swapoff swapon sysfs uselib userfaultfd ustat
"""
_ALLOWED = frozenset((*ORDINARY_CALLS.split(), *_FURTHER_CALLS.split())) - {"clone"}
_REFUSED = frozenset(" ".join((_NEVER, *_BY_CAPABILITY.values())).split())
_WIDTH = re.compile(r"(_time64|32|64)$")

_STOPS = tuple(
    f"SCMP_ACT_{each}" for each in ("ERRNO", "KILL", "KILL_THREAD", "KILL_PROCESS", "TRAP")
)
_PROFILE_KEYS = "defaultAction defaultErrnoRet defaultErrno architectures archMap syscalls flags"
_RULE_KEYS = "name names action args comment includes excludes errnoRet errno"
_ARGUMENT_KEYS = "index value valueTwo op"
_ARCHITECTURES = {"amd64", "arm64"}
_COMPARISONS = {
    f"SCMP_CMP_{name}": getattr(operator, name.lower())
    for name in ("EQ", "NE", "LT", "LE", "GT", "GE")
}
_NEW_NAMESPACES = 0x7E020000
# First arguments that the default refuses: AF_VSOCK, and personalities that weaken memory's guards.
_REFUSED_ARGUMENTS = {"socket": (40,), "personality": (0x40000, 0x100000, 0x400000)}


@dataclass(frozen=True, slots=True)
class Comparison:
    weaker: tuple[str, ...] = ()
    """What it allows and the default refuses."""
    unjudged: tuple[str, ...] = ()
    """The calls that it allows, and that are not known here."""


def compare_with_default(text: str, capabilities: Collection[str]) -> Comparison:
    """Raises `ValueError` for a profile that is not understood. Capabilities have no `CAP_`."""
    try:
        profile = json.loads(text, object_pairs_hook=_without_repeats)
        if profile.get("defaultAction") in ("SCMP_ACT_ALLOW", "SCMP_ACT_LOG") or not profile:
            return Comparison(("every call that it does not name",))
        if _only(profile, _PROFILE_KEYS)["defaultAction"] not in _STOPS:
            raise ValueError("its defaultAction is not understood")
        calls = {
            call for rule in profile.get("syscalls") or () for call in _let_by(rule, capabilities)
        }
    except json.JSONDecodeError as error:
        raise ValueError(f"its line {error.lineno} is not JSON") from None
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError("it does not have the form of a profile") from None
    calls -= {call for name in capabilities for call in _BY_CAPABILITY.get(name, "").split()}
    weaker = {each for each in calls if each in (*_REFUSED, *_REFUSED_ARGUMENTS)}
    return Comparison(tuple(sorted(weaker)), tuple(sorted(calls - weaker)))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it repeats a key")
    return found


def _only(mapping: Any, keys: str) -> Any:
    """The engine also takes a key in another case, so none may be passed over."""
    for key in sorted(mapping.keys() - keys.split()):
        raise ValueError(f"its key {key[:40]!r} is not understood")
    return mapping


def _let_by(rule: Any, capabilities: Collection[str]) -> Iterator[str]:
    """The calls that a rule allows, beyond those that the default always does."""
    if _only(rule, _RULE_KEYS)["action"] in _STOPS:
        return
    includes, excludes = rule.get("includes") or {}, rule.get("excludes") or {}
    needed, barred = (
        {each.removeprefix("CAP_") for each in terms.get("caps") or ()}
        for terms in (includes, excludes)
    )
    if not (needed.issubset(capabilities) and barred.isdisjoint(capabilities)):
        return
    if _ARCHITECTURES.isdisjoint(includes.get("arches") or _ARCHITECTURES):
        return
    arguments = [_only(each, _ARGUMENT_KEYS) for each in rule.get("args") or ()]
    first = [each for each in arguments if not each.get("index")]
    # With two tests of one argument, the runtime lets a call by if it passes any test at all.
    is_lone = len({each.get("index", 0) for each in arguments}) == len(arguments)
    test = first[0] if first and is_lone else None
    for name in filter(None, (rule.get("name"), *(rule.get("names") or ()))):
        if name == "clone":
            is_within = bool(test) and _forbids_namespaces(test)
        elif name in _REFUSED_ARGUMENTS:
            is_within = bool(test) and not any(_passes(test, n) for n in _REFUSED_ARGUMENTS[name])
        else:
            is_within = name in _ALLOWED or _WIDTH.sub("", name) in _ALLOWED
        if not is_within:
            yield name


def _forbids_namespaces(test: Any) -> bool:
    is_masked = test["op"] == "SCMP_CMP_MASKED_EQ" and not test.get("valueTwo")
    return bool(is_masked and test["value"] & _NEW_NAMESPACES == _NEW_NAMESPACES)


def _passes(test: Any, argument: int) -> bool:
    if test["op"] == "SCMP_CMP_MASKED_EQ":
        return bool(argument & test.get("value", 0) == test.get("valueTwo", 0))
    return bool(_COMPARISONS[test["op"]](argument, test.get("value", 0)))
