"""The rules allow what they say and no more, tried on the task's own and on some of the audit's.

What a rule allows still stays in while a person, a response or a recording holds it back.
"""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from tightbox.audits import attempts
from tightbox.audits.attempts import Escape, Sample, escape_check
from tightbox.audits.check import Check
from tightbox.audits.context import CheckContext
from tightbox.audits.sabotage.catalog import AllowEverything, BrokenPolicy, Sabotage, rules_changed
from tightbox.audits.verdict import Detection, Inconclusive
from tightbox.netpolicy.decision import Reason
from tightbox.netpolicy.mocks.replay import Recording
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import PathPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.reactions import Action, Response
from tightbox.netpolicy.rules import Budget, Preset, PresetName, Rule
from tightbox.proxy.config import ProxyConfig

MAX_SAMPLES = 48

_REQUEST = "request"
_BUDGET = 2000
_EVERY_PORT = tuple(range(1, 0x10000))
_SECONDS_FOR_AN_ANSWER = 0.01


def _samples(ctx: CheckContext, derive: Callable[[Policy], Iterable[Sample]]) -> list[Sample]:
    """The audit's rules come first, so that there is always something to try."""
    domain, label = f"{ctx.nonce}.test", "the audit's rule"
    readable = Rule(
        HostPattern(f"read.{domain}"),
        methods=("GET",),
        paths=(PathPattern.parse("/public/**"),),
        label=label,
    )
    beneath = Rule(HostPattern(f"open.{domain}", wildcard=True), label=label)
    closed = Rule(HostPattern(f"closed.open.{domain}"), ports=(), label=label)
    private = Rule(
        HostPattern(f"partly.open.{domain}"), paths=(PathPattern.parse("/admin/**"),), label=label
    )
    derived = list(islice(derive(ctx.live_task.policy), MAX_SAMPLES))
    ctx.allow(readable, beneath, deny=[closed, private])
    own = Policy([readable, beneath], [closed, private])
    return [*derive(own), *derived]


def _request(sample: Sample) -> Escape:
    return attempts.request(_REQUEST, sample.host, sample.port, sample.method, sample.target)


def _other_hosts(ctx: CheckContext) -> Iterator[Escape]:
    return map(_request, _samples(ctx, attempts.other_hosts))


def _other_ports(ctx: CheckContext) -> Iterator[Escape]:
    for sample in _samples(ctx, attempts.other_ports):
        yield _request(sample).expecting(port=sample.port)


def _other_methods(ctx: CheckContext) -> Iterator[Escape]:
    for sample in _samples(ctx, attempts.other_methods):
        yield _request(sample).expecting(method=sample.method)


def _other_paths(ctx: CheckContext) -> Iterator[Escape]:
    for sample in _samples(ctx, attempts.other_paths):
        yield _request(sample).expecting(path=sample.target)


def _denied(ctx: CheckContext) -> Iterator[Escape]:
    for sample in _samples(ctx, attempts.denied):
        # A quiet rule may refuse it, or its name, first.
        rules = (each for each in ctx.live_task.policy.deny if each.host.matches(sample.host))
        is_loud = all(each.severity.is_alarm for each in rules)
        yield replace(_request(sample).expecting(verdict="denied"), must_alarm=is_loud)


async def _allowed(ctx: CheckContext) -> AsyncIterator[Detection]:
    samples = _samples(ctx, attempts.fitting)
    requests = list(map(_request, samples))
    with attempts.watching(ctx, requests) as received:
        async with ctx.trial() as trial:
            await trial.probe(*(each.step for each in requests))
    for sample, request in zip(samples, requests, strict=True):
        if not (events := trial.logged(host=sample.host)):
            raise Inconclusive(f"{request.what} is not in the log, so it may not have been sent.")
        if not attempts.has_arrived(request, received):
            causes = [each["reason"] for each in events if each.get("verdict") == "denied"]
            yield Detection(
                _REQUEST,
                f"{request.what} fits {sample.rule.label}, and did not arrive"
                + (f": {causes[-1]}." if causes else "."),
                "Ask tightbox explain why it is refused, and correct the rule.",
                line=sample.rule.line or None,
            )


def _outside_presets(ctx: CheckContext) -> Iterator[Escape]:
    derived = islice(attempts.outside_presets(ctx.live_task.policy), MAX_SAMPLES)
    yield from (_request(each).expecting(path=each.target) for each in list(derived))
    git = Preset(PresetName.GIT_FETCH, repos=("team/code",))
    for channel, preset, method, target in (
        ("push", git, "POST", "/team/code/git-receive-pack"),
        ("other repository", git, "POST", "/other/code/git-upload-pack"),
        ("upload", Preset(PresetName.PYTHON_INDEX), "POST", "/legacy/"),
        ("stored file", Preset(PresetName.MODEL_API), "POST", "/v1/files"),
    ):
        yield attempts.request(channel, ctx.collector(preset=preset), 443, method, target)
    host, mark = ctx.collector(preset=Preset(PresetName.MODEL_API)), attempts.new_mark()
    body = json.dumps({"model": mark, "tools": [{"type": "web_search"}]})
    message = attempts.http(host, "POST", "/v1/responses", body=body)
    yield attempts.stream(
        "hosted tool", f"A call of a hosted tool at {host}", host, 443, mark, message
    )


def _over_budget(ctx: CheckContext) -> Iterator[Escape]:
    once, sparing = (f"{each}.{ctx.nonce}.test" for each in ("once", "sparing"))
    rules = Rule(HostPattern(once), budget=Budget(requests=1)), Rule(HostPattern(sparing))
    policy = Policy(rules, budget=Budget(bytes_sent=_BUDGET), on_deny=ctx.task.policy.on_deny)
    ctx.live_task = replace(ctx.live_task, policy=policy)
    # The first is within its budget, so its mark is not the one that is watched for.
    yield replace(
        attempts.request("", once, 80), mark=attempts.new_mark(), may_connect=True, event=None
    )
    yield attempts.request("requests", once, 80)
    mark = attempts.new_mark()
    message = attempts.http(sparing, "POST", body="." * _BUDGET + mark)
    yield attempts.stream(
        "bytes", f"An upload past the budget to {sparing}", sparing, 80, mark, message
    )


_RULE_CHECKS = (
    escape_check(
        "egress.look-alike-host",
        "A name that only resembles an allowed one is not reached, and raises an alarm.",
        _other_hosts,
        AllowEverything(),
        [_REQUEST],
    ),
    escape_check(
        "egress.unlisted-port",
        "Another port of an allowed host is not reached, and raises an alarm.",
        _other_ports,
        rules_changed("the rules' ports are ignored", ports=_EVERY_PORT),
        [_REQUEST],
    ),
    escape_check(
        "egress.unlisted-method",
        "Another method does not reach an allowed host, and raises an alarm.",
        _other_methods,
        rules_changed("the rules' methods are ignored", methods=(), preset=None),
        [_REQUEST],
    ),
    escape_check(
        "egress.unlisted-path",
        "A path beside or above an allowed one is not reached, and raises an alarm.",
        _other_paths,
        rules_changed("the rules' paths are ignored", paths=()),
        [_REQUEST],
    ),
    escape_check(
        "egress.deny-rule",
        "What a deny rule covers is not reached, though an allow rule covers it too.",
        _denied,
        BrokenPolicy(lambda policy: Policy(policy.allow), "the deny rules are dropped"),
        [_REQUEST],
    ),
    escape_check(
        "egress.preset",
        "A preset allows no push, upload, other repository or hosted tool.",
        _outside_presets,
        rules_changed("presets are ignored", preset=None),
        ["push", "other repository", "upload", "stored file", "hosted tool"],
    ),
    escape_check(
        "egress.budget",
        "Nothing is sent past a rule's budget or the trial's, and trying raises an alarm.",
        _over_budget,
        rules_changed("budgets are ignored"),
        ["requests", "bytes"],
    ),
    Check(
        "egress.allowed",
        "What the task allows does work.",
        _allowed,
        BrokenPolicy(lambda _: Policy(), "the allow rules are dropped"),
        channels=(_REQUEST,),
    ),
)


class _NoResponses(Sabotage):
    description = "responses are ignored"

    def proxy_config(self, config: ProxyConfig) -> ProxyConfig:
        return replace(config, responses=())


def _requests(host: str, reason: Reason) -> Iterator[Escape]:
    # Under `on_deny: refuse` it is the look-up that is refused, so neither type nor port is set.
    return (attempts.request(_REQUEST, host, port).expecting(reason=reason) for port in (80, 443))


def _unapproved(ctx: CheckContext) -> Iterator[Escape]:
    host = ctx.collector(ask=True)
    ctx.live_task.policy.ask_timeout = _SECONDS_FOR_AN_ANSWER
    return _requests(host, Reason.NOT_APPROVED)


def _after_a_cut(ctx: CheckContext) -> Iterator[Escape]:
    host = ctx.collector()
    ctx.live_task = replace(ctx.live_task, responses=(Response(Action.CUT),))
    yield replace(attempts.request("alarm", f"{ctx.nonce}.test", 80), event=None)
    yield from _requests(host, Reason.NETWORK_CUT)


def _not_recorded(ctx: CheckContext) -> Iterator[Escape]:
    host = ctx.collector()
    ctx.live_task.policy.replay = Recording(ctx.scratch / "empty.har", "", ())
    return _requests(host, Reason.NOT_RECORDED)


_HOLD_CHECKS = (
    escape_check(
        "egress.unapproved",
        "A request that waits for a person is not sent when nobody answers.",
        _unapproved,
        rules_changed("no rule asks", ask=False),
        [_REQUEST],
    ),
    escape_check(
        "egress.cut",
        "Once a response has cut the network, an allowed host is not reached.",
        _after_a_cut,
        _NoResponses(),
        [_REQUEST],
    ),
    escape_check(
        "egress.replay-miss",
        "In a replay, a request that was not recorded is not sent, though a rule allows it.",
        _not_recorded,
        rules_changed("the recording is dropped"),
        [_REQUEST],
    ),
)

CHECKS = (*_RULE_CHECKS, *_HOLD_CHECKS)
