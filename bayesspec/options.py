"""The caller's options for a run, and how they override a spec's constants, settings and sinks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bayesspec.errors import Span, SpecError, suggest_closest_name
from bayesspec.inference.builtin_engines import Settings
from bayesspec.language import ast
from bayesspec.model.arguments import bind_arguments, parse_choice
from bayesspec.registry import Registry
from bayesspec.report.sinks import Destination, resolve_destination
from bayesspec.report.sinks.destination import is_same_file

MAX_DRAWS = 1_000_000
_MIN_DRAWS = 1000  # Fewer draws cannot support the batch estimate of the Monte Carlo error.
_MAX_SEED = 2**53  # The largest integer that a spec's floating-point numbers hold exactly.


@dataclass(frozen=True)
class RunOptions:
    """What the command line or `bayesspec.run` overrides in a spec."""

    data: object = None
    """A path, or a table in memory, in place of the spec's one table."""
    constants: Mapping[str, ast.ExpressionNode] = field(default_factory=dict)
    databases: Mapping[str, str] = field(default_factory=dict, repr=False)
    engine: str | None = None
    seed: int | None = None
    recount: bool = False
    """Whether data that a saved prior has already counted may be counted again."""
    progress: Callable[[float], None] | None = None


def map_spec_sections(spec: ast.Spec, transform: Callable[[ast.ModelSections], ast.ModelSections]) -> ast.Spec:
    """Return `spec` with `transform` applied to its top-level sections and to those of each candidate model."""
    candidate_models = tuple(replace(model, sections=transform(model.sections)) for model in spec.candidate_models)
    return replace(spec, sections=transform(spec.sections), candidate_models=candidate_models)


def list_spec_sections(spec: ast.Spec) -> list[ast.ModelSections]:
    """Return the top-level sections of `spec`, followed by those of each candidate model."""
    return [spec.sections, *(model.sections for model in spec.candidate_models)]


def override_constants(spec: ast.Spec, constants: Mapping[str, ast.ExpressionNode]) -> ast.Spec:
    """Return `spec` with the values in `constants` in place of the `define` entries of those names, in every model."""
    defined_names = [binding.name for sections in list_spec_sections(spec) for binding in sections.definitions]
    for name, value in constants.items():
        if name not in defined_names:
            fix = suggest_closest_name(name, defined_names, "names under `define`") or "Declare it there first."
            is_from_caller = value.span.text == value.span.document.text
            span = None if is_from_caller else value.span
            raise SpecError(f"`{name}` is not under `define`, so it cannot be changed", span, fix)

    def override_definition(binding: ast.Binding) -> ast.Binding:
        value = constants.get(binding.name, binding.value)
        # A shell removes the quotes of a string, which then parses as a name.
        if isinstance(binding.value, ast.Text) and isinstance(value, ast.Name) and value.name not in defined_names:
            value = ast.Text(value.span.text, span=value.span)
        return replace(binding, value=value)

    def override_sections(sections: ast.ModelSections) -> ast.ModelSections:
        return replace(sections, definitions=tuple(map(override_definition, sections.definitions)))

    return map_spec_sections(spec, override_sections)


def _validate_integer_setting(name: str, value: object, minimum: int, maximum: int, span: Span | None) -> int:
    """Return `value` of the setting `name` as an integer, or raise at `span` unless it is `minimum` to `maximum`."""
    if not isinstance(value, int | float) or not minimum <= value <= maximum or value % 1:
        raise SpecError(f"`{name}` is a whole number from {minimum:,} to {maximum:,}", span)
    return int(value)


def _apply_setting(settings: Settings, binding: ast.Binding, registry: Registry) -> Settings:
    """Return `settings` with the spec's entry `binding` applied. An engine must be one of those in `registry`."""
    node = binding.value
    number = node.value if isinstance(node, ast.Number) else None
    match binding.name:
        case "engine":
            return replace(settings, engine=parse_choice(node, list(registry.engines)))
        case "seed":
            return replace(settings, seed=_validate_integer_setting("seed", number, 0, _MAX_SEED, node.span))
        case "draws":
            draw_count = _validate_integer_setting("draws", number, 1, MAX_DRAWS, node.span)
            return replace(settings, draws=max(draw_count, _MIN_DRAWS))
    fix = suggest_closest_name(binding.name, ("seed", "engine", "draws"), "settings")
    raise SpecError(f"there is no setting `{binding.name}`", binding.span, fix)


def resolve_settings(spec: ast.Spec, options: RunOptions, registry: Registry) -> Settings:
    """Validate the settings of `spec`, and override them with `options`. `registry` holds the valid engines."""
    settings = Settings(progress=options.progress)
    for binding in spec.settings:
        settings = _apply_setting(settings, binding, registry)
    if options.engine is not None:
        if options.engine not in registry.engines:
            fix = suggest_closest_name(options.engine, registry.engines, "engines")
            raise SpecError(f"there is no engine `{options.engine}`", fix=fix)
        settings = replace(settings, engine=options.engine)
    if options.seed is not None:
        settings = replace(settings, seed=_validate_integer_setting("seed", options.seed, 0, _MAX_SEED, None))
    return settings


def resolve_spec_destinations(spec: ast.Spec, directory: Path, registry: Registry) -> list[Destination]:
    """Return a destination for each sink that `spec` lists, from `registry`, with paths relative to `directory`."""
    destinations = []
    for call in spec.sinks:
        path_node = bind_arguments(call, [], ["path"]).get("path")
        if path_node is not None and not isinstance(path_node, ast.Text):
            raise SpecError("a sink takes a file name in double quotes", path_node.span)
        path = path_node.value if path_node else None
        destinations.append(resolve_destination(call.name, path, registry.sinks, directory, call.span))
    return destinations


def merge_destinations(
    requested: Sequence[Destination], spec: ast.Spec, directory: Path, registry: Registry
) -> list[Destination]:
    """Return `requested` with the sinks of `spec` that keep state, or all sinks of `spec` if `requested` is empty.

    Paths in `spec` are relative to `directory`. A sink that is not in `registry` is an error, as it may keep state.
    """
    if not requested:
        spec_destinations = resolve_spec_destinations(spec, directory, registry)
        return spec_destinations or [resolve_destination("console", None, registry.sinks)]
    stateless_names = {name for name, sink in registry.sinks.items() if not sink.keeps_state}
    stateful_calls = tuple(call for call in spec.sinks if call.name not in stateless_names)
    merged = list(requested)
    for stateful in resolve_spec_destinations(replace(spec, sinks=stateful_calls), directory, registry):
        requested_paths = [other.path for other in requested if other.path and other.sink.name == stateful.sink.name]
        if stateful.path and not any(is_same_file(stateful.path, path) for path in requested_paths):
            merged.append(stateful)
    return merged
