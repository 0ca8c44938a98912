"""Finds the rules under which an agent could browse, or keep files, through a model's provider."""

import re
from collections.abc import Iterator

from tightbox.audits.analyser import analyser, task_of
from tightbox.audits.static.rules import (
    Exposure,
    plant_rules,
    planted_rule,
    ports_left,
    rule_finding,
    writes,
)
from tightbox.audits.verdict import Detection
from tightbox.audits.workload import Workload
from tightbox.netpolicy.credentials import CredentialKind
from tightbox.netpolicy.names import HostPattern
from tightbox.netpolicy.presets.hosted_tools import STORED_STATE
from tightbox.netpolicy.presets.model_api import binds, names_endpoints
from tightbox.netpolicy.rule_compare import host_covers
from tightbox.netpolicy.rules import Preset, PresetName, Rule
from tightbox.netpolicy.task import Task

# The hosted tools that are not known to fetch from the web. Any other is a finding.
_CLOSED_TOOLS = frozenset(
    ("code_execution", "file_search", "image_generation", "tool_search", "advisor")
)
_MODEL_KEYS = (CredentialKind.OPENAI, CredentialKind.ANTHROPIC)
_PROVIDER_NAMES = """
    api.openai.com *.api.openai.com chatgpt.com api.anthropic.com claude.ai *.openai.azure.com
    *.services.ai.azure.com *.cognitiveservices.azure.com generativelanguage.googleapis.com
    cloudcode-pa.googleapis.com
    aiplatform.googleapis.com api.mistral.ai api.cohere.com api.cohere.ai api.x.ai api.groq.com
    api.deepseek.com api.together.xyz api.together.ai api.fireworks.ai api.perplexity.ai
    openrouter.ai api.cerebras.ai api.deepinfra.com api.sambanova.ai api.moonshot.ai
    api.moonshot.cn api.z.ai open.bigmodel.cn api.minimax.io dashscope.aliyuncs.com
    dashscope-intl.aliyuncs.com router.huggingface.co api-inference.huggingface.co
    integrate.api.nvidia.com api.replicate.com models.github.ai api.githubcopilot.com
    gateway.ai.cloudflare.com ai-gateway.vercel.sh api.portkey.ai"""
_PROVIDERS = tuple(map(HostPattern.parse, _PROVIDER_NAMES.split()))
_MODEL_PATH = re.compile(
    r"(?:/chat/completions|/v1/completions|/v1/responses|:(?:streamG|g)enerateContent"
    r"|:(?:streamR|r)awPredict|/model/.+/(?:converse|invoke)[a-z-]*)$"
)
_REGIONAL = re.compile(r"bedrock[\w-]*\.[\w-]+\.amazonaws\.com|[\w-]+-aiplatform\.googleapis\.com")


def is_model_provider(host: str) -> bool:
    return any(each.matches(host) for each in _PROVIDERS) or bool(_REGIONAL.fullmatch(host))


def unchecked_model_calls(task: Task) -> Iterator[Detection]:
    policy = task.policy
    calls = [rule for rule in policy.allow if Exposure.of(rule) is Exposure.MODEL]
    for rule in policy.allow:
        if Exposure.of(rule) is Exposure.MODEL:
            yield from _browsing_tools(task, rule)
        elif sign := _sign_of_a_model_api(task, rule, calls):
            evidence = (
                f"{rule.label} allows more than model calls at {rule.host}, {sign}. The agent can "
                "have the provider browse for it, or share files with other trials."
            )
            edit = "write preset: model-api in place of its methods and paths, or remove it"
            yield rule_finding("no preset", task, rule, evidence, edit)


def _browsing_tools(task: Task, rule: Rule) -> Iterator[Detection]:
    listed = rule.preset.tools if rule.preset and writes(rule, rule.host, task.policy.deny) else ()
    for tool in sorted(set(listed) - _CLOSED_TOOLS):
        evidence = (
            f"{rule.label} lets the provider at {rule.host} run {tool}, through which the agent "
            "can reach hosts that no rule allows."
        )
        if tool == STORED_STATE:
            evidence = f"{rule.label} lets the agent read what other trials stored at {rule.host}."
        yield rule_finding("tool", task, rule, evidence, f"remove {tool} from tools", tool)


def _sign_of_a_model_api(task: Task, rule: Rule, calls: list[Rule]) -> str | None:
    denials = task.policy.deny
    # Nothing is checked under a tcp rule, but on another port that is likely another service.
    known = [*_PROVIDERS, *(each.host for each in calls if not rule.is_tcp)]
    known += [rule.host] * bool(_REGIONAL.fullmatch(rule.host.name))

    def is_open(host: HostPattern) -> bool:
        """Where the preset binds, a rule that names no endpoint adds nothing to it."""
        over = [c for c in calls if host_covers(c.host, host) or host_covers(c.host, rule.host)]
        is_bound = all(any(binds(each, port) for each in over) for port in rule.ports)
        return rule.host.overlaps(host) and (rule.is_tcp or names_endpoints(rule) or not is_bound)

    for spec in task.credentials:
        for host in filter(is_open, spec.use_at):
            # With a real key, a read fetches what other trials stored.
            reads = spec.real_from_env and not rule.preset and ports_left(rule, host, denials)
            is_for_models = spec.kind in _MODEL_KEYS or any(map(host.overlaps, known))
            if is_for_models and (reads or writes(rule, host, denials)):
                return f"where the model key {spec.name} is used"
    if any(writes(rule, host, denials) for host in filter(is_open, known)):
        return "which serves models"
    is_named = is_open(rule.host) and any(_MODEL_PATH.search(str(path)) for path in rule.paths)
    return "whose path is a model's" if is_named and writes(rule, rule.host, denials) else None


@analyser(
    "egress.model-apis",
    "Models are called only under the model-api preset, with no hosted tool that can browse.",
    "a provider is allowed with no preset, and another with web search",
    plant_rules(
        planted_rule("api.openai.com"),
        planted_rule("models.test", preset=Preset(PresetName.MODEL_API, tools=("web_search",))),
    ),
    channels=("no preset", "tool"),
)
def _model_apis(workload: Workload) -> Iterator[Detection]:
    return unchecked_model_calls(task_of(workload))
