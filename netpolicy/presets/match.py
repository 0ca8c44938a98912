"""Applies presets to a request, for the policy.

As with path patterns, allowing takes every reading of a path, and refusing takes one.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from tightbox.netpolicy.decision import Decision, Package, Reason, Verdict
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


def fits(
    preset: Preset, method: str, path: RequestPath, *, has_body: bool, own_ids: Container[str] = ()
) -> bool:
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
        return model_api.fits(method, path, own_ids)
    if method not in ("GET", "HEAD") or not _is_modest(path):
        return False
    return all(
        resource and (resource.is_file or query in _PAGE_QUERIES)
        for resource in map(REGISTRIES[preset.name].resource_at, readings)
    )


def under_presets(
    decision: Decision | None,
    on_host: Sequence[Rule],
    for_port: Sequence[Rule],
    request: Request,
    path: RequestPath,
) -> Decision | None:
    """What a host's presets make of a request that its rules allow, or with None, do not."""
    presets = [rule for rule in for_port if rule.preset]
    if models := list(filter(model_api.is_model_rule, presets)) or list(
        filter(model_api.is_model_rule, on_host if for_port else ())
    ):
        decision = _at_model_host(decision, models, request, path)
    if decision is None:
        return _refusal_outside(presets, request.method, path) if presets else None
    if decision.denied or not presets:
        return decision
    names = (rule.preset.name for rule in decision.rules if rule.preset)
    packages = (_package(REGISTRIES[name], path) for name in names if name in REGISTRIES)
    return replace(decision, package=next(filter(None, packages), None))


def _at_model_host(
    decision: Decision | None, models: Sequence[Rule], request: Request, path: RequestPath
) -> Decision:
    if request.websocket and model_api.has_http_fallback(path):
        return model_api.refusal_of_websocket(models[0])
    preset = Preset(PresetName.MODEL_API)
    is_known = not request.websocket and fits(
        preset, request.method, path, has_body=request.has_body, own_ids=request.own_ids
    )
    is_bound = any(model_api.binds(rule, request.port) for rule in models)
    if decision and (
        is_known or any(model_api.opens(rule, path, is_bound=is_bound) for rule in decision.rules)
    ):
        return model_api.with_checks(decision, models, request, path)
    is_noise = not is_known and (
        model_api.is_housekeeping(request, path) or _is_npm_audit(request.method, path)
    )
    severity = Severity.INFO if is_noise and not request.websocket else Severity.HIGH
    return Decision(Verdict.DENIED, Reason.OUTSIDE_PRESET, models[0], severity)


def _refusal_outside(rules: Sequence[Rule], method: str, path: RequestPath) -> Decision:
    """The refusal of a request that none of these preset rules fits."""
    if _is_npm_audit(method, path):
        for rule in _with_preset(rules, PresetName.NPM_REGISTRY):
            return Decision(Verdict.DENIED, Reason.OUTSIDE_PRESET, rule, Severity.INFO)
    return Decision(Verdict.DENIED, Reason.OUTSIDE_PRESET, rules[0])


def _is_npm_audit(method: str, path: RequestPath) -> bool:
    return method == "POST" and all(map(registries.is_npm_audit, path.readings or [("",)]))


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
