"""Programs in a sandbox see its limits, with or without a cgroup, and nothing of the host's."""

import json

import pytest

from tests.lab.boxes import output
from tests.lab.callers import eventually
from tests.lab.limits import SHOW_LIMITS, USAGE
from tightbox.sandboxes.cgroups.view import files_for
from tightbox.sandboxes.native.cgroup_mounts import hierarchies_in
from tightbox.sandboxes.spec import MIB, ResolvedLimits

JAVA = """
import java.lang.management.ManagementFactory;
public class Show {
    public static void main(String[] arguments) {
        for (int i = 0; i < 2000; i++) kept[i % 40] = new byte[1 << 20];
        var system = ManagementFactory.getPlatformMXBean(
            com.sun.management.OperatingSystemMXBean.class);
        System.out.println(system.getTotalMemorySize() + " " + Runtime.getRuntime().maxMemory());
    }
    static byte[][] kept = new byte[40][];
}
"""


def test_each_stage_sees_its_own_limits(caller):
    task = {
        "sandbox": {"limits": {"memory": "256MiB", "disk": "1GiB"}},
        "setup": {"run": f"({SHOW_LIMITS}) > seen", "limits": {"memory": "300MiB"}},
        "grader": {
            "run": f'test "$({SHOW_LIMITS})" = "{200 * MIB} 400000 2048" && echo 1',
            "limits": {"memory": "200MiB"},
        },
    }
    text = "\n".join(f"{key}: {json.dumps(value)}" for key, value in task.items())
    outcome = caller.shell(text, f"cat seen; {SHOW_LIMITS}")
    assert outcome.stdout == f"{300 * MIB} 400000 2048\n{256 * MIB} 400000 2048\n"
    assert json.loads((outcome.folder / "trial.json").read_text())["score"] == 1


def test_the_limits_cannot_be_changed_and_the_hosts_cgroups_are_not_shown(caller):
    script = """
        cut -d: -f3 /proc/self/cgroup | sort -u
        awk 'NR > 1 { print $3 }' /proc/cgroups | sort -u
        find /sys/fs/cgroup -mindepth 2 -type d
        grep -h tightbox- /proc/self/mountinfo /proc/*/cgroup
        for file in $(find /sys/fs/cgroup -type f); do (: >> $file) && echo $file; done 2> /dev/null
        ls -l /proc/1/fd/ 2> /dev/null | grep -e '->'
        mkdir /sys/fs/cgroup/new 2> /dev/null || umount /sys/fs/cgroup 2> /dev/null || echo refused
    """
    assert caller.shell("sandbox: {user: root}", script).stdout == "/\n1\nrefused\n"


def test_the_usage_follows_memory_and_not_files(boxes):
    with boxes.new() as box:
        output(box, "head -c 100M /dev/zero > file")
        box.spawn(["python3", "-c", "import time; held = b'x' * 40 * 2**20; time.sleep(60)"])
        assert eventually(lambda: 40 * MIB < int(output(box, USAGE)) < 70 * MIB)


@pytest.mark.heavy
def test_java_and_node_size_their_heaps_to_the_limit(caller):
    script = f"""
        echo '{JAVA}' > Show.java && javac Show.java && java Show
        node -p 'process.constrainedMemory() + " " + v8.getHeapStatistics().heap_size_limit'
    """
    outcome = caller.shell("sandbox: {limits: {memory: 256MiB}}", script)
    java, javas_heap, node, nodes_heap = map(int, outcome.stdout.split())
    assert java == node == 256 * MIB
    assert javas_heap <= 128 * MIB
    assert nodes_heap < 320 * MIB
    assert not outcome.events(type="limit")


def test_both_versions_give_the_stated_figures():
    limits = ResolvedLimits(cpus=1.5, memory=64 * MIB, processes=9)
    old, new = files_for(limits, 1), files_for(limits, 2)
    assert old["memory.limit_in_bytes"] == new["memory.max"] == f"{64 * MIB}\n"
    assert (old["cpu.cfs_quota_us"], new["cpu.max"]) == ("150000\n", "150000 100000\n")
    assert old["pids.max"] == new["pids.max"] == "9\n"


def test_a_hierarchy_is_the_sandboxs_own_only_if_init_is_outside_its_root():
    memberships = "3:cpu,cpuacct:/../..\n2:memory:/\n1:name=systemd:/\n0::/../..\n"
    assert hierarchies_in(memberships) == {"cpu,cpuacct": (3, True), "memory": (2, False)}
