"""What the gateway's own netlink messages make, read back with an independent library."""

import json
import subprocess
import sys

from tightbox.system.layout import GATEWAY, SANDBOX

READ_BACK = """
import fcntl, json, os
from pyroute2 import IPRoute
from pyroute2.nftables.main import NFTables
from tightbox.sandboxes.gateway import attach_gateway

def links():
    with IPRoute() as kernel:
        return {
            "up": sorted(each.get("ifname") for each in kernel.get_links() if each["flags"] & 1),
            "peers": [[each.get("local"), each.get("address"), each["prefixlen"]]
                      for each in kernel.get_addr(family=2) if each["index"] != 1],
            "neighbours": [[each.get("dst"), each["state"]] for each in kernel.get_neighbours(2)],
            "gateways": [each.get("gateway") for each in kernel.get_default_routes(family=2)],
        }

endpoints = [("203.0.113.9", port) for port in range(1000, 1300)]
os.unshare(os.CLONE_NEWNET)
listener, *_ = attach_gateway(endpoints, [80], "198.19.0.0/16")
found = {"sandbox": links()}
keeps_the_link = os.open("/proc/self/ns/net", os.O_RDONLY)
SIOCGSKNS = 0x894C
os.setns(fcntl.ioctl(listener, SIOCGSKNS), os.CLONE_NEWNET)
with NFTables(nfgen_family=2) as tables:
    last = [rule.get_attr("NFTA_RULE_EXPRESSIONS")[-1] for rule in tables.get_rules()]
ends = [each.get_attr("NFTA_EXPR_NAME") for each in last]
print(json.dumps(found | {"gateway": links(), "ends": ends}))
"""


def test_each_side_has_one_peer_and_only_the_sandbox_has_a_route():
    done = subprocess.run([sys.executable, "-c", READ_BACK], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    found, gateway, sandbox = json.loads(done.stdout), str(GATEWAY), str(SANDBOX)
    assert found["sandbox"] == {
        "up": ["eth0", "lo"],
        "peers": [[sandbox, gateway, 32]],
        "neighbours": [[gateway, 0x80]],
        "gateways": [gateway],
    }
    assert found["gateway"] == {
        "up": ["sandbox"],
        "peers": [[gateway, sandbox, 32]],
        "neighbours": [[sandbox, 0x80]],
        "gateways": [],
    }
    assert found["ends"] == ["redir"] * 304 + ["immediate", "reject", "immediate", "reject"]
