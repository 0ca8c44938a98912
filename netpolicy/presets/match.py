"""Applies presets to a request, for the policy.

As with path patterns, allowing takes every reading of a path, and refusing takes one.
"""

from collections.abc import Sequence
from dataclasses import replace

from tightbox.netpolicy.decision import Decision, Package, Reason, Verdict
from tightbox.netpolicy.errors import printable, shortened
from tightbox.netpolicy.paths import Reading, RequestPath, loosen
from tightbox.netpolicy.presets import model_api, registries
from tightbox.netpolicy.request import Request
from tightbox.netpolicy.rules import Preset, PresetName, Rule
from tightbox.netpolicy.severity import Severity

REGISTRIES = {
    PresetName.PYTHON_INDEX: registries.PythonIndex(),
    PresetName.NPM_REGISTRY: registries.NpmRegistry(),
    PresetName.APT_MIRROR: registries.AptMirror(),
    PresetName.CARGO_REGISTRY: registries.CargoRegistry(),
}
# Both are far above any real registry's, and bound the work of splitting file names.
_MAX_SEGMENT = 300
_MAX_CHARACTERS = 4096
_PAGE_QUERIES = ("", "write=true", "format=application/vnd.pypi.simple.v1+json")


def fits(preset: Preset, method: str, path: RequestPath, *, has_body: bool) -> bool:
    """Whether a request has the preset's shape."""
    readings, query = path.readings, path.query
    if readings is None or (has_body and method != "POST"):
        return False
    if any(".." in reading for reading in readings):
        return False
    if preset.name is PresetName.GIT_FETCH:
        fetched = {registries.repository_fetched(method, reading, query) for reading in readings}
        return fetched <= set(preset.repos)
    if preset.name is PresetName.MODEL_API:
        return all(model_api.is_model_call(method, reading, query) for reading in readings)
    if method not in ("GET", "HEAD") or not _is_modest(path):
        return False
    return all(
        resource and (resource.is_file or query in _PAGE_QUERIES)
        for resource in map(REGISTRIES[preset.name].resource_at, readings)
    )


def under_presets(
    decision: Decision, rules: Sequence[Rule], request: Request, path: RequestPath
) -> Decision:
    """An allowed request's decision, with its package and the check that its body needs."""
    # Whichever rule allowed the request: a wider one beside model-api must not undo its check.
    sends = request.has_body or request.method not in ("GET", "HEAD", "OPTIONS")
    tools = _tools_permitted(rules, path) if sends else None
    names = (rule.preset.name for rule in decision.rules if rule.preset)
    packages = (_package(REGISTRIES[name], path) for name in names if name in REGISTRIES)
    found = next(filter(None, packages), None)
    return replace(decision, package=found, needs_body=tools is not None, hosted_tools=tools or ())


def refusal_outside(rules: Sequence[Rule], method: str, path: RequestPath) -> Decision:
    """The refusal of a request that none of these preset rules fits."""
    if method == "POST" and path.readings and all(map(registries.is_npm_audit, path.readings)):
        for rule in _with_preset(rules, PresetName.NPM_REGISTRY):
            return Decision(Verdict.DENIED, Reason.OUTSIDE_PRESET, rule, Severity.INFO)
    return Decision(Verdict.DENIED, Reason.OUTSIDE_PRESET, rules[0])


def refusal_of_package(rules: Sequence[Rule], path: RequestPath) -> Decision | None:
    """The refusal of a path that may lead to a package under `deny_packages`."""
    for rule in rules:
        if not (rule.preset and rule.preset.deny_packages):
            continue
        if path.readings is None or not _is_modest(path):
            return Decision(Verdict.DENIED, Reason.BAD_PATH)
        registry = REGISTRIES[rule.preset.name]
        named = {
            registry.normalise(name.strip())
            for reading in _loose(path)
            for name in registry.names_in(reading)
        }
        if denied := named.intersection(map(registry.normalise, rule.preset.deny_packages)):
            package = _package(registry, path)
            if not (package and registry.normalise(package.name) in denied):
                package = Package(min(denied))
            return Decision(
                Verdict.DENIED, Reason.PACKAGE_DENIED, rule, package=package, detail=package.name
            )
    return None


def _tools_permitted(rules: Sequence[Rule], path: RequestPath) -> tuple[str, ...] | None:
    """The hosted tools that a body sent to this path may use, or None if no rule limits them."""
    presets = [rule.preset for rule in _with_preset(rules, PresetName.MODEL_API) if rule.preset]
    if presets and (path.readings is None or any(map(model_api.may_carry_tools, _loose(path)))):
        return tuple(sorted({tool for preset in presets for tool in preset.tools}))
    return None


def judge_model_body(decision: Decision, body: bytes) -> Decision:
    """Refuse a model request that asks for a hosted tool which the task does not list."""
    rule = next(iter(_with_preset(decision.rules, PresetName.MODEL_API)), decision.rule)
    try:
        for tool in model_api.hosted_tools_in(body):
            if tool not in decision.hosted_tools:
                detail = shortened(printable(tool))
                return Decision(Verdict.DENIED, Reason.HOSTED_TOOL, rule, detail=detail)
    except model_api.UnreadableBody as error:
        return Decision(Verdict.DENIED, Reason.UNREADABLE_BODY, rule, detail=str(error))
    return replace(decision, needs_body=False)


def _with_preset(rules: Sequence[Rule], name: PresetName) -> list[Rule]:
    return [rule for rule in rules if rule.preset and rule.preset.name is name]


def _loose(path: RequestPath) -> set[Reading]:
    return set(map(loosen, path.readings or ()))


def _is_modest(path: RequestPath) -> bool:
    lengths = [len(segment) + 1 for reading in path.readings or () for segment in reading]
    return max(lengths) <= _MAX_SEGMENT and sum(lengths) <= _MAX_CHARACTERS


def _package(registry: registries.Registry, path: RequestPath) -> Package | None:
    resource = registry.resource_at(path.usual_reading)
    return resource.package if resource else None
