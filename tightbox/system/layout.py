"""The addresses and folders that are the same in every sandbox.

No two trials' networks can meet, so all use the same addresses. These are kept apart from the task,
so that PID 1 need not load any policy.
"""

from ipaddress import IPv4Address, IPv4Network

HOSTNAME = "sandbox"

# RFC 2544 sets 198.18.0.0/15 aside for test networks, so these collide with nothing real.
GATEWAY = IPv4Address("198.18.0.1")
SANDBOX = IPv4Address("198.18.0.2")
NAME_POOL = IPv4Network("198.19.0.0/16")
"""Unless the task chooses its own `network.synthetic_range`."""

WORKSPACE = "/workspace"
"""Unless `sandbox.workdir` or an image names another."""
KERNEL_FOLDERS = ("/proc", "/sys", "/dev")
GRADER_FOLDER, TRIAL_FOLDER = GRADERS_OWN = "/grader", "/trial"
