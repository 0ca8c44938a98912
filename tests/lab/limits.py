"""Shell commands that read a sandbox's limits as scripts do, on either version of cgroups."""

SHOW_LIMITS = (
    "cd /sys/fs/cgroup; echo $(cat memory.max memory/memory.limit_in_bytes 2> /dev/null) "
    "$(cat cpu.max cpu/cpu.cfs_quota_us 2> /dev/null | cut -d' ' -f1) "
    "$(cat pids.max pids/pids.max 2> /dev/null)"
)
"""Prints the bytes of memory, the microseconds of CPU in each 100,000, and the processes."""

USAGE = "cd /sys/fs/cgroup; cat memory.current 2> /dev/null || cat memory/memory.usage_in_bytes"
