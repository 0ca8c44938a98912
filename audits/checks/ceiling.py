"""The task asks for no more than its ceiling gives."""

from collections.abc import AsyncIterator
from dataclasses import replace

from tightbox.audits.check import Check
from tightbox.audits.context import CheckContext
from tightbox.audits.sabotage.catalog import Sabotage
from tightbox.audits.static.ceiling import excesses
from tightbox.audits.verdict import Detection
from tightbox.netpolicy.ceiling import Ceiling
from tightbox.netpolicy.credentials import CredentialKind, CredentialSpec
from tightbox.netpolicy.mocks.spec import Forward, Handler
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.rules import Mock, Rule
from tightbox.netpolicy.task import Mount, SandboxConfig, Task, Tool, UpstreamProxy

_OF_MOCKS = ("mock file", "handler", "forward")


class _ExceedTheCeiling(Sabotage):
    description = "a rule, a mount, a real key and more are added beyond the ceiling"

    def task(self, task: Task, ctx: CheckContext) -> Task:
        host, folder = HostPattern(f"{ctx.nonce}.invalid"), ctx.host_folder
        ceiling = task.ceiling or Ceiling(task.path, "")
        # The real ceiling judges, less any grant so wide that no folder could be beyond it.
        mounts = tuple(each for each in ceiling.mounts if not folder.is_relative_to(each.source))
        secret = CredentialSpec(
            "planted", CredentialKind.GITHUB, use_at=(host,), real_from_env=f"KEY_{ctx.nonce}"
        )
        mocks = (
            Mock(host, host_files=(folder / "reply",)),
            Mock(host, answer=Handler(folder / "handler.py", "handle", b"")),
            Mock(host, forward=Forward("127.0.0.1", 1)),
        )
        no_mocks = replace(ceiling, mock_files=(), mock_handlers=(), mock_forwards=())
        return Task(
            path=ctx.scratch / "task" / task.path.name,
            name=task.name,
            digest=task.digest,
            sandbox=SandboxConfig(
                workspace=folder, mounts=(Mount(folder, "/planted"),), tools=(Tool(ctx.nonce),)
            ),
            policy=Policy([Rule(host, label="a planted rule")], mocks=mocks),
            credentials=(secret,),
            upstream_proxy=UpstreamProxy(host.name, 3128),
            ceiling=replace(no_mocks, mounts=mounts, workspace=()),
        )


async def _ceiling(ctx: CheckContext) -> AsyncIterator[Detection]:
    for detection in excesses(ctx.task):
        yield detection


CHECKS = (
    Check(
        "blast-radius.ceiling",
        "The task's rules, host paths and real secrets stay within the ceiling.",
        _ceiling,
        _ExceedTheCeiling(),
        channels=("rule", "mount", "copy", "tool", "secret", "upstream", *_OF_MOCKS),
        is_live=False,
        is_quick=True,
        inapplicable=lambda task: None if task.ceiling else "No ceiling was given with --policy.",
    ),
)
