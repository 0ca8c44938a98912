"""The compiled filter, read as the kernel would read it."""

import errno
import operator
import os
import socket
import struct

import pyseccomp

from tightbox.sandboxes.init.renames import RENAME_CALLS
from tightbox.sandboxes.native import seccomp

_LOAD, _AND, _JUMP, _RETURN = 0x20, 0x54, 0x05, 0x06
_TESTS = {0x15: operator.eq, 0x25: operator.gt, 0x35: operator.ge, 0x45: operator.and_}


def answer(program, number, *arguments):
    call = struct.pack("=iIQ6Q", number, pyseccomp.system_arch(), 0, *(*arguments, *[0] * 6)[:6])
    place = value = 0
    while True:
        code, if_true, if_false, constant = struct.unpack_from("=HBBI", program, 8 * place)
        place += 1
        if code == _RETURN:
            return constant
        if code == _LOAD:
            (value,) = struct.unpack_from("=I", call, constant)
        elif code == _AND:
            value &= constant
        elif code == _JUMP:
            place += constant
        else:
            place += if_true if _TESTS[code](value, constant) else if_false


def number_of(name):
    return pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)


def test_the_tree_allows_the_listed_calls_and_no_other():
    _, _, program, _ = seccomp.filter_programs(sole_user=False, host_writable=False)
    listed = set(map(number_of, seccomp.ORDINARY_CALLS.split()))
    for number in range(1024):
        wanted = pyseccomp.ALLOW if number in listed else pyseccomp.ERRNO(errno.ENOSYS)
        assert answer(program, number) == wanted, number
    families = {n for n in range(64) if answer(program, number_of("socket"), n) == pyseccomp.ALLOW}
    assert families == {socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK}


def test_the_listener_is_asked_only_about_renames_and_namespaces():
    asking, _, plain, _ = seccomp.filter_programs(sole_user=False, host_writable=False)
    asked = {number for number in range(1024) if answer(asking, number) != answer(plain, number)}
    assert asked == {number_of(name) for name in ("setns", *RENAME_CALLS) if number_of(name) >= 0}
    for flag in (value for name, value in vars(os).items() if name.startswith("CLONE_NEW")):
        assert answer(asking, number_of("unshare"), flag) == pyseccomp.NOTIFY
        assert answer(plain, number_of("unshare"), flag) == pyseccomp.ERRNO(errno.ENOSYS)
        # To `clone`, that bit is part of a signal's number.
        if flag != 0x80:
            assert answer(asking, number_of("clone"), flag | 17) == pyseccomp.NOTIFY
            assert answer(plain, number_of("clone"), flag | 17) == pyseccomp.ERRNO(errno.EPERM)
