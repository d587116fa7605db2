"""Bind the arguments of a call to parameter names, and parse enumerated options."""

from collections.abc import Sequence

from bayesspec.errors import SpecError
from bayesspec.language import ast
from bayesspec.model import suggestions


def bind_arguments(
    call: ast.Call,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    allow_extra_keywords: bool = False,
    usage: str = "",
) -> dict[str, ast.ExpressionNode]:
    """Return the arguments of a call by parameter name.

    Parameters
    ----------
    call
        The call whose positional and keyword arguments are bound.
    required, optional
        The parameter names, in positional order.
    allow_extra_keywords
        Whether keywords that are not in `optional` are left to the caller. `required` is then positional-only.
    usage
        The fix in error messages. The default shows the signature.

    Raises
    ------
    SpecError
        If an argument is surplus, repeated, unknown or missing.
    """
    parameter_names = [*required, *optional]
    if not usage:
        signature = ", ".join([*required, *(f"{name}=" for name in optional)])
        usage = f"Write it as {call.name}({signature})."
    if len(call.arguments) > len(parameter_names):
        raise SpecError(f"too many arguments for `{call.name}`", call.arguments[len(parameter_names)].span, usage)
    arguments = dict(zip(parameter_names, call.arguments, strict=False))
    for keyword in call.keywords:
        if keyword.name in parameter_names and not (allow_extra_keywords and keyword.name in required):
            if keyword.name in arguments:
                raise SpecError(f"`{keyword.name}` is given twice", keyword.span, usage)
            arguments[keyword.name] = keyword.value
        elif not allow_extra_keywords:
            hint = suggestions.suggest_option(keyword.name, parameter_names)
            hint = hint or _suggest_comparison(call, keyword, required)
            raise SpecError(f"`{call.name}` has no option `{keyword.name}`", keyword.span, f"{hint} {usage}".strip())
    for name in required:
        if name not in arguments:
            raise SpecError(f"`{call.name}` lacks its `{name}`", call.span, usage)
    return arguments


def _suggest_comparison(call: ast.Call, keyword: ast.KeywordArgument, required: Sequence[str]) -> str:
    """Suggest `==` for `keyword` if `required` has a condition and `call` has only keywords, else return ""."""
    if not call.arguments and {"event", "condition"} & set(required):
        return f"To compare, write {keyword.name} == {keyword.value.span.text}."
    return ""


def parse_choice(expression: ast.ExpressionNode | None, choices: Sequence[str]) -> str:
    """Return the one of `choices` that `expression` names, bare or quoted and in any case, or raise `SpecError`.

    If `expression` is None, return the first choice.
    """
    if expression is None:
        return choices[0]
    match expression:
        case ast.Name(name=text) | ast.Text(value=text) if text.lower() in choices:
            return text.lower()
    cause = f"`{expression.span.text}` is not a choice here"
    raise SpecError(cause, expression.span, f"The choices are: {', '.join(choices)}.")
