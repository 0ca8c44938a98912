"""A caller with an engine and no subordinate ids builds with true owners, under the rules."""

import pytest

from tests.lab.docker import BUSYBOX

pytestmark = pytest.mark.heavy

TASK = """
sandbox: {backend: docker, build: ., user: root}
setup: {allow: [allowed.test]}
"""
STEPS = f"""FROM {BUSYBOX}
RUN mkdir -p /app/old && chown -R agent:agent /app && wget -qO /got http://allowed.test/a \\
    && ! wget -q http://evil.test/ && cp $NODE_EXTRA_CA_CERTS /ca && rm /bin/vi && ln /got /same \\
    && chmod 755 /root
USER agent
RUN --mount=type=cache,target=/app/c/d,uid=1000 --mount=source=given,target=/in/given \\
    --mount=target=/root touch /app/c/d/x && rm -r /app/old && cat /in/given /root/given > /app/new
"""


def test_a_member_of_the_group_builds_with_true_owners(member, network):
    member.write("given", "given\n")
    member.write("Dockerfile", STEPS)
    script = "stat -c %u /app /app/new; stat -c %h /got; cat /got /ca /app/new; ls -A /app"
    outcome = member.run(TASK, "sh", "-c", f"{script}; ls -d /bin/vi /in /root/given 2>/dev/null")
    assert outcome.stdout == ("1000\n1000\n2\nhello from allowed.test/a\ngiven\ngiven\nnew\n"), (
        outcome.stderr
    )
    assert network.forbidden_saw == []
