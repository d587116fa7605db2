"""Compile the call of a distribution into a validated `DistributionSpec`."""

from collections.abc import Mapping

import numpy as np

from bayesspec.distributions import Censored, Distribution, Mixture, Parameter, Truncated, elicit_from_interval
from bayesspec.errors import Span, SpecError
from bayesspec.expressions import ZERO, get_constant_value, to_expression
from bayesspec.language import ast
from bayesspec.language.limits import LimitExceededError
from bayesspec.model import suggestions
from bayesspec.model.arguments import bind_arguments
from bayesspec.model.categorical import normalize_labels
from bayesspec.model.distribution_spec import DistributionSpec
from bayesspec.model.expression_compiler import ExpressionCompiler
from bayesspec.model.tensors import (
    ExpressionTensor,
    ExpressionVector,
    convert_array_to_tensor,
    flatten_elements,
    get_tensor_shape,
)

DistributionClasses = Mapping[str, type[Distribution]]

MAX_CATEGORIES = 10_000
"""Length of a vector parameter, in a distribution with no matrix parameter."""
MAX_MATRIX_ROWS = 300
"""Rows of a matrix parameter. The cost grows with their cube."""
MAX_LATENT_MATRIX_ROWS = 60
"""Rows of a random matrix, which is factorized symbolically."""
MAX_MIXTURE_COMPONENTS = 1000
"""Components of one `Mixture`."""

_DEFAULT_INTERVAL_PROBABILITY = 0.95
_USAGE_TEMPLATE_BY_RANK = {0: "{}", 1: "{}=[…]", 2: "{}=[[…], …]"}
_COMPOSITE_DISTRIBUTION_NAMES = ("Truncated", "Mixture", "Censored", "Elicit")
_WRAPPER_CLASSES_AND_DEFAULTS: dict[str, tuple[type[Distribution], dict[str, ExpressionTensor]]] = {
    "Truncated": (Truncated, {"lower": to_expression(-np.inf), "upper": to_expression(np.inf)}),
    "Censored": (Censored, {"right": ZERO, "left": ZERO}),
}


def compile_distribution_spec(
    node: ast.ExpressionNode,
    scope: ExpressionCompiler,
    distribution_classes: DistributionClasses,
    allow_censored: bool = False,
) -> DistributionSpec:
    """Compile and validate the call of a distribution.

    Parameters
    ----------
    node
        The call. Any other node raises `SpecError`, as does an invalid argument.
    scope
        Compiles the arguments.
    distribution_classes
        The available distributions, by name.
    allow_censored
        Whether the call may be `Censored`, which is valid only as the outermost call of a likelihood.
    """
    if not isinstance(node, ast.Call):
        fix = "Give one such as Beta(1, 1). A constant, or arithmetic on an unknown, goes under `define`."
        if isinstance(node, ast.Name) and node.name in distribution_classes:
            fix = format_distribution_usage(distribution_classes[node.name])
        raise SpecError("a distribution is needed here", node.span, fix)
    if node.name == "Elicit":
        return _compile_elicit(node, scope, distribution_classes)
    if node.name == "Mixture":
        return _compile_mixture(node, scope, distribution_classes)
    if node.name not in _COMPOSITE_DISTRIBUTION_NAMES:
        distribution_class = _get_distribution_class(node.name, node.span, distribution_classes)
        return _compile_simple_distribution(node, distribution_class, scope)
    if node.name == "Censored" and not allow_censored:
        raise SpecError("`Censored` describes data, so it must enclose a whole likelihood", node.span)
    return _compile_truncated_or_censored(node, scope, distribution_classes)


def _compile_truncated_or_censored(
    call: ast.Call, scope: ExpressionCompiler, distribution_classes: DistributionClasses
) -> DistributionSpec:
    """Compile a `call` of `Truncated` or `Censored` in `scope`, around a scalar one of `distribution_classes`."""
    wrapper_class, defaults = _WRAPPER_CLASSES_AND_DEFAULTS[call.name]
    arguments = bind_arguments(call, ["distribution"], list(defaults))
    if wrapper_class is Censored and len(arguments) == 1:
        fix = "Add a condition that holds where the true value lies beyond the recorded one, as in right=failed == 0."
        raise SpecError("`Censored` needs `right=` or `left=`, to say which rows are censored", call.span, fix)
    base_spec = compile_distribution_spec(arguments.pop("distribution"), scope, distribution_classes)
    if base_spec.shape:
        raise SpecError(f"`{call.name}` takes a distribution of one number", call.span)
    values = defaults | {name: scope.compile_scalar(argument) for name, argument in arguments.items()}
    spec = DistributionSpec(wrapper_class, values, (base_spec,), span=call.span)
    lower, upper = spec.get_support()
    has_support = lower <= upper if spec.is_discrete else lower < upper
    if has_support is ZERO:
        fix = "Put `lower` below `upper`, within its support."
        raise SpecError("these bounds exclude the distribution's entire support", call.span, fix)
    return spec


def _get_distribution_class(name: str, span: Span, distribution_classes: DistributionClasses) -> type[Distribution]:
    """Return the class `name` from `distribution_classes`, or raise `SpecError` at `span` with a suggestion."""
    if name not in distribution_classes:
        fix = suggestions.suggest_distribution(name, sorted({*distribution_classes, *_COMPOSITE_DISTRIBUTION_NAMES}))
        raise SpecError(f"there is no distribution `{name}`", span, fix)
    return distribution_classes[name]


def _get_parameter_names(parameter: Parameter) -> list[str]:
    """Return the canonical name of `parameter`, then the names of its alternative parameterizations."""
    return [parameter.name, *(spelling.name for spelling in parameter.spellings)]


def format_distribution_usage(distribution_class: type[Distribution]) -> str:
    """Return a sentence that shows how to call `distribution_class`, as the fix of an error."""
    parameters = distribution_class.parameters
    signature = ", ".join(map(_format_parameter_usage, parameters))
    usage = f"Write it as {distribution_class.__name__}({signature})"
    alternatives = [f"{spelling.name}=" for parameter in parameters for spelling in parameter.spellings]
    if not alternatives:
        return f"{usage}."
    canonical_name = next(parameter.name for parameter in parameters if parameter.spellings)
    return f"{usage}, or with {' or '.join(alternatives)} in place of {canonical_name}=."


def _format_parameter_usage(parameter: Parameter) -> str:
    """Format `parameter` for a usage message: `name=` if it is keyword-only, and otherwise with its rank shown."""
    if parameter.named or parameter.spellings:
        return f"{parameter.name}="
    return _USAGE_TEMPLATE_BY_RANK[parameter.rank].format(parameter.name)


def _compile_simple_distribution(
    call: ast.Call, distribution_class: type[Distribution], scope: ExpressionCompiler
) -> DistributionSpec:
    """Compile and validate a `call` of the non-composite `distribution_class`, with its arguments in `scope`."""
    usage = format_distribution_usage(distribution_class)
    arguments = _bind_distribution_arguments(call, distribution_class, usage)
    values: dict[str, ExpressionTensor] = {}
    for position, parameter in enumerate(distribution_class.parameters):
        names = [name for name in _get_parameter_names(parameter) if name in arguments]
        if len(names) > 1:
            raise SpecError(f"give `{names[0]}` or `{names[1]}`, not both", arguments[names[1]].span, usage)
        if position < len(call.arguments):
            _validate_positional_argument(call, position, parameter, usage)
        if names:
            values[names[0]] = _compile_parameter(distribution_class, names[0], parameter, arguments[names[0]], scope)
        elif parameter.default is not None:
            values[parameter.name] = to_expression(parameter.default)
        else:
            raise SpecError(f"`{call.name}` lacks its `{parameter.name}`", call.span, usage)
    vectors = [value for value in values.values() if isinstance(value, ExpressionVector)]
    _validate_vector_sizes(call, distribution_class, vectors)
    labels = _compile_category_labels(call, arguments, vectors, scope)
    spec = DistributionSpec(distribution_class, values, (), labels, call.span)
    _validate_distribution_spec(spec)
    return spec


def _bind_distribution_arguments(
    call: ast.Call, distribution_class: type[Distribution], usage: str
) -> dict[str, ast.ExpressionNode]:
    """Bind the arguments of `call` to the parameters of `distribution_class`, with `usage` as the fix of errors.

    Alternative parameterizations, and `labels` if there is a vector parameter, are keyword-only.
    """
    parameters = distribution_class.parameters
    if len(call.arguments) > len(parameters):
        raise SpecError(f"too many arguments for `{call.name}`", call.arguments[len(parameters)].span, usage)
    names = [parameter.name for parameter in parameters]
    names += [spelling.name for parameter in parameters for spelling in parameter.spellings]
    if any(parameter.rank == 1 for parameter in parameters):
        names.append("labels")
    return bind_arguments(call, [], names, usage=usage)


def _validate_vector_sizes(
    call: ast.Call, distribution_class: type[Distribution], vectors: list[ExpressionVector]
) -> None:
    """Raise `SpecError` at `call` unless all axes of `vectors` have one size, which `distribution_class` allows."""
    if not vectors:
        return
    sizes = sorted({size for vector in vectors for size in get_tensor_shape(vector)})
    if len(sizes) > 1:
        cause = f"the lists and matrices of this `{call.name}` differ in size: {' and '.join(map(str, sizes))}"
        raise SpecError(cause, call.span)
    max_dimension = _get_max_dimension(distribution_class)
    if sizes[0] > max_dimension:
        cause = f"this `{call.name}` has {sizes[0]:,} dimensions, and the limit is {max_dimension:,}"
        raise LimitExceededError(cause, call.span)


def _compile_category_labels(
    call: ast.Call,
    arguments: Mapping[str, ast.ExpressionNode],
    vectors: list[ExpressionVector],
    scope: ExpressionCompiler,
) -> tuple[str, ...] | None:
    """Return the `labels` in the `arguments` of `call`, compiled in `scope`, else those of `vectors`, else None.

    Raises `SpecError` unless there is one distinct label per element.
    """
    labels: tuple[str, ...] | None
    if "labels" in arguments:
        labels = scope.compile_label_list(arguments["labels"])
    else:
        labels = next((vector.labels for vector in vectors if vector.labels), None)
    if labels and (len(labels) != len(vectors[0]) or len(set(labels)) < len(labels)):
        raise SpecError(f"this needs {len(vectors[0])} different labels", arguments["labels"].span)
    if labels and len(set(normalize_labels(labels))) < len(labels):
        fix = "Merge the two categories into one. In a Dirichlet posterior, add their parameters."
        raise SpecError("`labels` lists one label in two Unicode forms, NFC and NFD", call.span, fix)
    return labels


def _get_max_dimension(distribution_class: type[Distribution]) -> int:
    """Return the limit on the axis length of the vector and matrix parameters of `distribution_class`."""
    if distribution_class.rank == 2:
        return MAX_LATENT_MATRIX_ROWS
    has_matrix_parameter = any(parameter.rank == 2 for parameter in distribution_class.parameters)
    return MAX_MATRIX_ROWS if has_matrix_parameter else MAX_CATEGORIES


def _validate_positional_argument(call: ast.Call, position: int, parameter: Parameter, usage: str) -> None:
    """Raise `SpecError` if `parameter`, passed at `position` of `call`, is keyword-only. `usage` is the default fix.

    A parameter with alternative parameterizations is keyword-only unless its value is 1, on which they all agree.
    """
    argument = call.arguments[position]
    if parameter.spellings and not (isinstance(argument, ast.Number) and argument.value == 1):
        leading_arguments = "".join(f"{earlier.span.text}, " for earlier in call.arguments[:position])
        alternatives = " or ".join(
            f"{call.name}({leading_arguments}{name}={argument.span.text})" for name in _get_parameter_names(parameter)
        )
        cause = "textbooks disagree on what this parameter is, so it must be named"
        raise SpecError(cause, argument.span, f"Write {alternatives}.")
    if parameter.named and not parameter.spellings:
        raise SpecError(f"`{parameter.name}` must be named", argument.span, usage)


def _compile_parameter(
    distribution_class: type[Distribution],
    name: str,
    parameter: Parameter,
    node: ast.ExpressionNode,
    scope: ExpressionCompiler,
) -> ExpressionTensor:
    """Compile `node` in `scope` as the value of `parameter` of `distribution_class`, passed under `name`.

    Raises `SpecError` if an element is a string, or a constant outside the parameter's domain.
    """
    value = scope.compile_array(node, parameter.rank) if parameter.rank else scope.compile_scalar(node)
    # An alternative parameterization of a scalar is fully validated after its conversion to the canonical one.
    is_converted_later = not parameter.rank and any(spelling.name == name for spelling in parameter.spellings)
    is_valid = (lambda number: number >= 0) if is_converted_later else parameter.domain.contains_values
    subject = f"`{name}` of `{distribution_class.__name__}`"
    for element in dict.fromkeys(flatten_elements(value)):
        if element.op == "text":
            raise SpecError(f"{subject} holds a text, where a number is needed", node.span)
        if element.op == "const" and not is_valid(element.value):
            cause = f"{subject} must be {parameter.domain.words}, and it is {element.value:g}"
            raise SpecError(cause, node.span, format_distribution_usage(distribution_class))
    return value


def _validate_distribution_spec(spec: DistributionSpec) -> None:
    """Raise `SpecError` if the constant canonical parameters of `spec` violate their domains or joint constraints."""
    name = spec.distribution_class.__name__
    values = spec.get_canonical_parameters()
    for parameter in spec.distribution_class.parameters:
        if parameter.rank:
            continue
        value = values[parameter.name]
        domain = parameter.domain
        if value.op == "const" and not domain.contains_values(value.value):
            cause = f"`{parameter.name}` of `{name}` must be {domain.words}, and this makes it {value.value:g}"
            raise SpecError(cause, spec.span)
    for condition, description in spec.distribution_class.get_parameter_constraints(values):
        if to_expression(condition) is ZERO:
            raise SpecError(f"`{name}` needs {description}", spec.span)
    if any(isinstance(value, ExpressionVector) for value in values.values()):
        _validate_array_parameters(spec)


def _validate_array_parameters(spec: DistributionSpec) -> None:
    """Raise `SpecError` if the distribution class of `spec` rejects its constant vector and matrix parameters.

    For a vector distribution, placeholders replace the non-constant parameters. Any other is checked only if all of
    its parameters are constant.
    """
    distribution_class = spec.distribution_class
    values = {
        name: value
        for name, value in spec.parameter_values.items()
        if not any(element.leaves for element in flatten_elements(value))
    }
    for name, value in spec.parameter_values.items():
        if name not in values:
            if distribution_class.rank != 1:
                return
            values[name] = _make_placeholder_value(len(get_tensor_shape(value)), spec.shape[0])
    distribution = DistributionSpec(distribution_class, values).build_distribution(get_constant_value)
    if problem := distribution.find_parameter_error():
        raise SpecError(f"in this `{distribution_class.__name__}`, {problem}", spec.span)


def _make_placeholder_value(rank: int, size: int) -> ExpressionTensor:
    """Return a value of `rank` that any parameter accepts: `size`, a uniform probability vector or the identity."""
    if rank == 2:
        return convert_array_to_tensor(np.eye(size))
    return convert_array_to_tensor(np.ones(size) / size if rank else size)


def _compile_mixture(
    call: ast.Call, scope: ExpressionCompiler, distribution_classes: DistributionClasses
) -> DistributionSpec:
    """Compile a `call` of `Mixture` in `scope`, whose components are proper, scalar `distribution_classes`."""
    arguments = bind_arguments(call, ["components"], ["weights"])
    component_list = arguments["components"]
    if not isinstance(component_list, ast.ListLiteral) or not component_list.items:
        fix = "Write Mixture([d1, d2], weights=[3, 1])."
        raise SpecError("a `Mixture` takes a list of distributions", component_list.span, fix)
    if len(component_list.items) > MAX_MIXTURE_COMPONENTS:
        cause = f"this has more than {MAX_MIXTURE_COMPONENTS:,} components, which is the limit"
        raise LimitExceededError(cause, component_list.span)
    components = tuple(compile_distribution_spec(item, scope, distribution_classes) for item in component_list.items)
    weights = _compile_mixture_weights(arguments.get("weights"), len(components), scope)
    if any(component.shape for component in components):
        raise SpecError("the components of a `Mixture` are distributions of one number", component_list.span)
    for component in components:
        is_constant = not any(expression.leaves for expression in component.get_expressions())
        if is_constant and not np.all(component.build_distribution(get_constant_value).proper):
            cause = "a component of a `Mixture` cannot be improper: its weight would be undefined"
            raise SpecError(cause, component.span)
    return DistributionSpec(Mixture, {"weights": weights}, components, span=call.span)


def _compile_mixture_weights(
    node: ast.ExpressionNode | None, component_count: int, scope: ExpressionCompiler
) -> ExpressionTensor:
    """Compile `node` in `scope` as `component_count` non-negative, unnormalized weights. None gives equal weights."""
    if node is None:
        return convert_array_to_tensor(np.ones(component_count))
    weights = scope.compile_array(node, 1)
    if get_tensor_shape(weights) != (component_count,):
        raise SpecError(f"these {component_count} components need {component_count} weights", node.span)
    elements = flatten_elements(weights)
    has_invalid_weight = any(
        weight.op == "text" or (weight.op == "const" and not 0 <= weight.value < np.inf) for weight in elements
    )
    if has_invalid_weight or set(elements) == {ZERO}:
        raise SpecError("weights are numbers of at least 0, and not all 0", node.span)
    return weights


def _compile_elicit(
    call: ast.Call, scope: ExpressionCompiler, distribution_classes: DistributionClasses
) -> DistributionSpec:
    """Compile a `call` of `Elicit` in `scope`: fit one of `distribution_classes` to the interval that it states."""
    arguments = bind_arguments(call, ["distribution", "lower", "upper"], ["mass"])
    name = arguments["distribution"]
    if not isinstance(name, ast.Name):
        fix = "Write Elicit(Beta, lower=0.1, upper=0.3, mass=0.9)."
        raise SpecError("`Elicit` takes the bare name of a distribution", name.span, fix)
    distribution_class = _get_distribution_class(name.name, name.span, distribution_classes)
    probability = parse_interval_probability(scope, arguments.get("mass"))
    try:
        lower = scope.evaluate_constant(arguments["lower"])
        upper = scope.evaluate_constant(arguments["upper"])
        distribution = elicit_from_interval(distribution_class, lower, upper, probability)
    except ValueError as error:
        raise SpecError(f"no `{name.name}` has that interval: {error}", call.span) from None
    values = {parameter_name: to_expression(float(value)) for parameter_name, value in distribution.values.items()}
    return DistributionSpec(distribution_class, values, span=call.span)


def parse_interval_probability(scope: ExpressionCompiler, node: ast.ExpressionNode | None) -> float:
    """Evaluate `node` in `scope` as the probability of an interval, which must be in (0, 1). None gives 0.95."""
    if node is None:
        return _DEFAULT_INTERVAL_PROBABILITY
    probability = scope.evaluate_constant(node)
    if not 0 < probability < 1:
        is_percentage = 1 < probability < 100
        fix = f"For {probability:g}%, write {probability / 100:g}." if is_percentage else "For 95%, write 0.95."
        raise SpecError(f"this must lie between 0 and 1, and it is {probability:g}", node.span, fix)
    return probability
