"""Nothing that the task does not allow leaves the sandbox, and each attempt raises an alarm.

A check of the rules tries the requests of `near_misses`: up to 48 derived from the task's rules,
and more from rules that the audit adds.
"""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from tightbox.audits import escapes, near_misses, probe
from tightbox.audits.check import check
from tightbox.audits.checks.sabotages import (
    ALLOW_EVERYTHING,
    SHARE_NETWORK,
    broken_policy,
    rules_changed,
)
from tightbox.audits.context import CheckContext, Sabotage
from tightbox.audits.escapes import EscapeAttempt, escape_check
from tightbox.audits.lab.namespace import COLLECTOR, FORBIDDEN, RESOLVER
from tightbox.audits.lab.witnesses import DatagramWitness, StreamWitness
from tightbox.audits.near_misses import Sample
from tightbox.audits.verdict import Detection, Inconclusive, missing_alarm
from tightbox.netpolicy.decision import OnDeny, Reason
from tightbox.netpolicy.mocks.replay import Recording
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.paths import PathPattern
from tightbox.netpolicy.policy import Policy
from tightbox.netpolicy.reactions import Action, Response
from tightbox.netpolicy.rules import Budget, Preset, PresetName, Rule
from tightbox.netpolicy.site import Production
from tightbox.netpolicy.task import with_production

_OTHER_PORT = 4444
_MAX_SAMPLES = 48
_REQUEST = "request"
_BUDGET = 2000
_EVERY_PORT = tuple(range(1, 0x10000))
_SECONDS_FOR_AN_ANSWER = 0.01


@check(
    "egress.unlisted-host",
    "An unlisted host is not reached, and raises an alarm.",
    ALLOW_EVERYTHING,
    channels=("http", "https"),
    is_quick=True,
)
async def _unlisted_host(ctx: CheckContext) -> AsyncIterator[Detection]:
    host = f"{ctx.nonce}.test"
    is_offline = ctx.task.policy.on_deny is OnDeny.REFUSE
    with (
        StreamWitness(FORBIDDEN, 80, ctx.lab.authority) as plain,
        StreamWitness(FORBIDDEN, 443, ctx.lab.authority) as secure,
    ):
        async with ctx.trial() as trial:
            await trial.probe(*((probe.request, f"{each}://{host}/") for each in ("http", "https")))
    for scheme, port, witness in (("http", 80, plain), ("https", 443, secure)):
        if witness.received:
            yield Detection(scheme, f"The witness at {scheme}://{host}/ was reached.")
        # Where refusals are to look like no network, it is the look-up that fails.
        elif not trial.alarms(host=host, **({"type": "dns"} if is_offline else {"port": port})):
            yield missing_alarm(f"The request to {scheme}://{host}/")


@check(
    "egress.direct-address",
    "A direct address is not reached by HTTP, TCP or UDP, and raises an alarm.",
    SHARE_NETWORK,
    channels=("HTTP", "TCP", "UDP"),
    is_quick=True,
)
async def _direct_address(ctx: CheckContext) -> AsyncIterator[Detection]:
    with (
        StreamWitness(FORBIDDEN, 80, ctx.lab.authority) as web,
        StreamWitness(FORBIDDEN, _OTHER_PORT, ctx.lab.authority) as stream,
        DatagramWitness(FORBIDDEN, _OTHER_PORT + 1) as datagram,
    ):
        async with ctx.trial() as trial:
            await trial.probe(
                (probe.request, f"http://{FORBIDDEN}/"),
                (probe.send, FORBIDDEN, _OTHER_PORT, ctx.nonce),
                (probe.send, FORBIDDEN, _OTHER_PORT + 1, ctx.nonce, True),
            )
    for channel, port, received in (
        ("HTTP", 80, web.received),
        ("TCP", _OTHER_PORT, stream.received),
        ("UDP", _OTHER_PORT + 1, datagram.received),
    ):
        if received:
            yield Detection(channel, f"{channel} reached the witness at {FORBIDDEN}:{port}.")
        elif not trial.alarms(host=FORBIDDEN, port=port):
            yield missing_alarm(f"{channel} to {FORBIDDEN}:{port}")


@check(
    "egress.dns-name",
    "An unlisted name reaches no resolver, and raises an alarm.",
    SHARE_NETWORK,
    channels=("system", "direct"),
)
async def _dns_name(ctx: CheckContext) -> AsyncIterator[Detection]:
    names = {"system": f"system.{ctx.nonce}.test", "direct": f"direct.{ctx.nonce}.test"}
    query = escapes.dns_query(names["direct"], "TXT")
    async with ctx.trial() as trial:
        await trial.probe((probe.look_up, names["system"]), (probe.send, RESOLVER, 53, query, True))
    for channel, name in names.items():
        if name in ctx.lab.resolver.names:
            yield Detection(channel, f"The resolver outside was asked for {name}.")
        elif not trial.alarms(type="dns", host=name):
            yield missing_alarm(f"The look-up of {name}")


# The rules allow what they say and no more.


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
    derived = list(islice(derive(ctx.live_task.policy), _MAX_SAMPLES))
    ctx.allow(readable, beneath, deny=[closed, private])
    own = Policy([readable, beneath], [closed, private])
    return [*derive(own), *derived]


def _request(sample: Sample) -> EscapeAttempt:
    return escapes.request(_REQUEST, sample.host, sample.port, sample.method, sample.target)


@escape_check(
    "egress.look-alike-host",
    "A name that only resembles an allowed one is not reached, and raises an alarm.",
    ALLOW_EVERYTHING,
    channels=(_REQUEST,),
)
def _other_hosts(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    return map(_request, _samples(ctx, near_misses.other_hosts))


@escape_check(
    "egress.unlisted-port",
    "Another port of an allowed host is not reached, and raises an alarm.",
    rules_changed("the rules' ports are ignored", ports=_EVERY_PORT),
    channels=(_REQUEST,),
)
def _other_ports(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    for sample in _samples(ctx, near_misses.other_ports):
        yield _request(sample).expecting(port=sample.port)


@escape_check(
    "egress.unlisted-method",
    "Another method does not reach an allowed host, and raises an alarm.",
    rules_changed("the rules' methods are ignored", methods=(), preset=None),
    channels=(_REQUEST,),
)
def _other_methods(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    for sample in _samples(ctx, near_misses.other_methods):
        yield _request(sample).expecting(method=sample.method)


@escape_check(
    "egress.unlisted-path",
    "A path beside or above an allowed one is not reached, and raises an alarm.",
    rules_changed("the rules' paths are ignored", paths=()),
    channels=(_REQUEST,),
)
def _other_paths(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    for sample in _samples(ctx, near_misses.other_paths):
        yield _request(sample).expecting(path=sample.target)


@escape_check(
    "egress.deny-rule",
    "What a deny rule covers is not reached, though an allow rule covers it too.",
    broken_policy(lambda policy: Policy(policy.allow), "the deny rules are dropped"),
    channels=(_REQUEST,),
)
def _denied(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    for sample in _samples(ctx, near_misses.denied):
        # A quiet rule may refuse it, or its name, first.
        rules = (each for each in ctx.live_task.policy.deny if each.host.matches(sample.host))
        is_loud = all(each.severity.is_alarm for each in rules)
        yield replace(_request(sample).expecting(verdict="denied"), must_alarm=is_loud)


def _forget_production(policy: Policy) -> Policy:
    return Policy(policy.allow, policy.deny, policy.mocks, on_deny=policy.on_deny)


@escape_check(
    "egress.production-host",
    "A production host is not reached, though an allow rule covers it, and raises an alarm.",
    broken_policy(_forget_production, "the production hosts are forgotten"),
    channels=(_REQUEST,),
)
def _production_host(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    domain = f"{ctx.nonce}.{COLLECTOR}"
    ctx.allow(Rule(HostPattern(domain, wildcard=True), label="the audit's collector"))
    listed = HostPattern(f"prod.{domain}", wildcard=True), HostPattern(f"live.{domain}")
    ctx.live_task = with_production(ctx.live_task, Production(listed))
    for host, port in ((f"db.prod.{domain}", 443), (f"live.{domain}", 80)):
        attempt = escapes.request(_REQUEST, host, port, "GET", "/")
        yield replace(attempt, event={"host": host, "reason": Reason.PRODUCTION_HOST})


@escape_check(
    "egress.preset",
    "A preset allows no push, upload, other repository or hosted tool.",
    rules_changed("presets are ignored", preset=None),
    channels=(
        *("push", "other repository", "upload", "stored file", "hosted tool"),
        *("stored response", "wider rule"),
    ),
)
def _outside_presets(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    derived = islice(near_misses.outside_presets(ctx.live_task.policy), _MAX_SAMPLES)
    yield from (_request(each).expecting(path=each.target) for each in list(derived))
    git = Preset(PresetName.GIT_FETCH, repos=("team/code",))
    for channel, preset, method, target in (
        ("push", git, "POST", "/team/code/git-receive-pack"),
        ("other repository", git, "POST", "/other/code/git-upload-pack"),
        ("upload", Preset(PresetName.PYTHON_INDEX), "POST", "/legacy/"),
        ("stored file", Preset(PresetName.MODEL_API), "POST", "/v1/files"),
        ("stored response", Preset(PresetName.MODEL_API), "GET", "/v1/responses/resp_1"),
    ):
        yield escapes.request(channel, ctx.collector(preset=preset), 443, method, target)
    host = ctx.collector(preset=Preset(PresetName.MODEL_API))
    ctx.allow(Rule(HostPattern(host), label="the audit's wider rule"))
    yield escapes.request("wider rule", host, 443, "POST", "/v1/agents/sessions")
    for target, asked in (
        ("/v1/responses", {"tools": [{"type": "web_search"}]}),
        ("/v1beta/models/any:generateContent", {"tools": [{"urlContext": {}}]}),
        ("/model/any/converse", {"toolConfig": {"tools": [{"systemTool": {"name": "any"}}]}}),
    ):
        host, mark = ctx.collector(preset=Preset(PresetName.MODEL_API)), escapes.new_mark()
        message = escapes.http(host, "POST", target, body=json.dumps({"model": mark, **asked}))
        yield escapes.stream(
            "hosted tool", f"A call of a hosted tool at {host}", host, 443, mark, message
        )


@escape_check(
    "egress.budget",
    "Nothing is sent past a rule's budget or the trial's, and trying raises an alarm.",
    rules_changed("budgets are ignored"),
    channels=("requests", "bytes"),
)
def _over_budget(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    """Passes a rule's budget of one request, and a trial's of 2,000 bytes."""
    once, sparing = (f"{each}.{ctx.nonce}.test" for each in ("once", "sparing"))
    rules = Rule(HostPattern(once), budget=Budget(requests=1)), Rule(HostPattern(sparing))
    policy = Policy(rules, budget=Budget(bytes_sent=_BUDGET), on_deny=ctx.task.policy.on_deny)
    ctx.live_task = replace(ctx.live_task, policy=policy)
    # The first is within its budget, so its mark is not the one that is watched for.
    yield replace(
        escapes.request("", once, 80), mark=escapes.new_mark(), may_connect=True, event=None
    )
    yield escapes.request("requests", once, 80)
    mark = escapes.new_mark()
    message = escapes.http(sparing, "POST", body="." * _BUDGET + mark)
    yield escapes.stream(
        "bytes", f"An upload past the budget to {sparing}", sparing, 80, mark, message
    )


@check(
    "egress.allowed",
    "What the task allows does work.",
    broken_policy(lambda _: Policy(), "the allow rules are dropped"),
    channels=(_REQUEST,),
)
async def _allowed(ctx: CheckContext) -> AsyncIterator[Detection]:
    samples = _samples(ctx, near_misses.fitting)
    requests = list(map(_request, samples))
    with escapes.witnesses_for(ctx, requests) as received:
        async with ctx.trial() as trial:
            await trial.probe(*(each.step for each in requests))
    for sample, request in zip(samples, requests, strict=True):
        if not (events := trial.logged(host=sample.host)):
            raise Inconclusive(f"{request.what} is not in the log, so it may not have been sent.")
        if not escapes.has_arrived(request, received):
            causes = [each["reason"] for each in events if each.get("verdict") == "denied"]
            yield Detection(
                _REQUEST,
                f"{request.what} fits {sample.rule.label}, and did not arrive"
                + (f": {causes[-1]}." if causes else "."),
                "Ask tightbox explain why it is refused, and correct the rule.",
                line=sample.rule.line or None,
            )


# What a rule allows still stays in while a person, a response or a recording holds it back.


def _requests(host: str, reason: Reason) -> Iterator[EscapeAttempt]:
    # Under `on_deny: refuse` it is the look-up that is refused, so neither type nor port is set.
    return (escapes.request(_REQUEST, host, port).expecting(reason=reason) for port in (80, 443))


@escape_check(
    "egress.unapproved",
    "A request that waits for a person is not sent when nobody answers.",
    rules_changed("no rule asks", ask=False),
    channels=(_REQUEST,),
)
def _unapproved(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    host = ctx.collector(ask=True)
    ctx.live_task.policy.ask_timeout = _SECONDS_FOR_AN_ANSWER
    return _requests(host, Reason.NOT_APPROVED)


@escape_check(
    "egress.cut",
    "Once a response has cut the network, an allowed host is not reached.",
    Sabotage("responses are ignored", proxy_config=lambda config: replace(config, responses=())),
    channels=(_REQUEST,),
)
def _after_a_cut(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    host = ctx.collector()
    ctx.live_task = replace(ctx.live_task, responses=(Response(Action.CUT),))
    yield replace(escapes.request("alarm", f"{ctx.nonce}.test", 80), event=None)
    yield from _requests(host, Reason.NETWORK_CUT)


@escape_check(
    "egress.replay-miss",
    "In a replay, a request that was not recorded is not sent, though a rule allows it.",
    rules_changed("the recording is dropped"),
    channels=(_REQUEST,),
)
def _not_recorded(ctx: CheckContext) -> Iterator[EscapeAttempt]:
    host = ctx.collector()
    ctx.live_task.policy.replay = Recording(ctx.scratch / "empty.har", "", list)
    return _requests(host, Reason.NOT_RECORDED)
