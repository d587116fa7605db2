"""Suggest fixes for undefined names, most of which users know from R, Stan, PyMC or a textbook."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

from bayesspec.language import format_identifier

_MAX_LISTED_COLUMNS = 30  # Column names per table in one message.
_MAX_COMPARED_NAMES = 5000  # Bounds the time that fuzzy matching takes on a very wide table.
# Thresholds on difflib's similarity ratio, in [0, 1]. The first is its default, and the others are empirical.
_MIN_NAME_SIMILARITY = 0.6
_MIN_FUNCTION_SIMILARITY = 0.7
_MIN_OPERATOR_NAME_SIMILARITY = 0.85  # For a name such as `log(x)` to count as a misspelled column.


def _expand_alias_keys(table: Mapping[str, str]) -> dict[str, str]:
    """Return `table` with one entry for each of the space-separated aliases in its keys."""
    return {alias: value for aliases, value in table.items() for alias in aliases.split()}


_FUNCTION_SUGGESTIONS = _expand_alias_keys(
    {
        "ln": "The natural logarithm is log(x).",
        "log2": "Write log(x) / log(2).",
        "sigmoid expit logistic plogis invlogit ilogit": "Write inv_logit(x).",
        "qlogis": "Write logit(p).",
        "pnorm phi": "Write normal_cdf(x).",
        "pow power square": "Write a power as x^2.",
        "ifelse iif case": "Write where(condition, a, b).",
        "max pmax maximum": "The larger of two is where(a > b, a, b). Under `queries`, best(rate) ranks levels.",
        "min pmin minimum": "The smaller of two is where(a < b, a, b).",
        "sum len length count nrow": "A likelihood line adds up its rows by itself, so give it the column as it is.",
        "c list vector array matrix": "Write a list as [1, 2], and a matrix as [[1, 0], [0, 1]].",
        "var variance": "Write sd(x)^2.",
        "std stdev stddev se": "Write sd(x).",
        "avg average e expectation expected": "Write mean(x).",
        "p prob probability": "Under `queries`, write P(event), as in P(rate > 0.5).",
        "hdi hpd hpdi": "Under `queries`, write interval(x, method=hpd).",
        "ci cri eti credibleinterval confint": "Under `queries`, write interval(x, level=0.95).",
        "map": "Under `queries`, write mode(x).",
        "mle": "Under `queries`, write classical(x).",
        "cdf": "Under `queries`, write P(x <= 2).",
        "pdf pmf": "Under `queries`, write density(x, 2).",
        "percentile ppf": "Under `queries`, write quantile(x, 0.9).",
        "sample samples simulate": "Under `queries`, write draws(x, n=1000).",
        "predict posteriorpredictive forecast": "Under `queries`, write predictive(y).",
        "marginallikelihood": "Under `queries`, write evidence().",
        "summary": "A `summary` is the whole value of a name under `data`. To describe an unknown, write posterior(x).",
        "readcsv readexcel readparquet csv load open": 'Under `data`, write read("file.csv").',
        "read sql": "It is allowed only under `data`, as the whole value of a name.",
    }
)
_DISTRIBUTION_SUGGESTIONS = _expand_alias_keys(
    {
        "n norm gauss gaussian": "Write Normal(mean, sd=).",
        "t student": "Write StudentT(df, loc, scale=).",
        "u unif": "Write Uniform(lower, upper).",
        "exp expon": "Write Exponential(rate=).",
        "bin binom": "Write Binomial(n, p).",
        "nb negbin nbinom negbinomial": "Write NegativeBinomial(r, p).",
        "ig": "Write InverseGamma(shape, scale).",
        "lnorm lognorm": "Write LogNormal(mu, sd=).",
        "mvn mvnormal multinormal mnorm mvnorm": "Write MultivariateNormal(mean, cov=).",
        "doubleexponential": "Write Laplace(loc, scale).",
        "chisq chi2 chisquare chisquared": "With k degrees of freedom, write Gamma(k / 2, scale=2).",
        "truncnorm truncatednormal": "Write Truncated(Normal(mean, sd=), lower=, upper=).",
        "halft halfstudentt": "Write Truncated(StudentT(df, 0, scale=), lower=0).",
        "zip zeroinflatedpoisson": "Write Mixture([Point(0), Poisson(rate)], weights=[w, 1 - w]).",
        "delta dirac constant fixed": "Write Point(value), or put a constant under `define`.",
        "jeffreys reference": "That is Beta(0.5, 0.5) for a proportion, Flat() for a mean and LogFlat() for a spread.",
    }
)
_PARAMETER_ALIASES = _expand_alias_keys(
    {
        "mu loc location m meanlog": "mean mu loc",
        "mean": "mu loc",
        "sigma s std stdev scale sdlog": "sd scale",
        "sd": "scale",
        "variance sigma2": "var",
        "tau prec": "precision",
        "lambda lam": "rate",
        "a shape1": "alpha lower",
        "b shape2": "beta upper",
        "alpha k": "shape",
        "min low": "lower",
        "max high": "upper",
        "nu dof": "df",
        "size trials": "n r",
        "prob theta": "p",
    }
)
_CONSTANT_SUGGESTIONS = _expand_alias_keys(
    {
        "true false yes no": "Write true or false, in lower case. A label takes double quotes.",
        "e": "For Euler's number, write exp(1).",
        "infinity inf": "Write inf.",
    }
)


def _normalize_name(name: str) -> str:
    """Return `name` case-folded and without underscores or dots."""
    return name.casefold().replace("_", "").replace(".", "")


def _find_closest_name(name: str, choices: Iterable[str], min_similarity: float = _MIN_NAME_SIMILARITY) -> str | None:
    """Return the one of `choices` most like `name` after normalization, or None if none reaches `min_similarity`."""
    candidates = list(choices)[:_MAX_COMPARED_NAMES]
    choice_by_normalized_name = {_normalize_name(choice): choice for choice in reversed(candidates)}
    matches = difflib.get_close_matches(_normalize_name(name), choice_by_normalized_name, 1, min_similarity)
    return choice_by_normalized_name[matches[0]] if matches else None


def suggest_function(name: str, function_names: Sequence[str]) -> str:
    """Return the fix for the undefined function `name`: its equivalent, the closest of `function_names`, or all."""
    advice = _FUNCTION_SUGGESTIONS.get(_normalize_name(name))
    if advice and not _find_closest_name(name, function_names, min_similarity=1):
        return advice
    if closest_name := _find_closest_name(name, function_names, _MIN_FUNCTION_SIMILARITY):
        return f"Did you mean `{closest_name}`?"
    return f"The functions here are: {', '.join(sorted(function_names))}."


def suggest_distribution(name: str, distribution_names: Sequence[str]) -> str:
    """Return the fix for the undefined `name`: its equivalent, the closest of `distribution_names`, or all of them."""
    normalized_name = _normalize_name(name)
    for alias in (normalized_name, normalized_name.removeprefix("d")):  # R and JAGS write dnorm and dbeta.
        if alias in _DISTRIBUTION_SUGGESTIONS:
            return _DISTRIBUTION_SUGGESTIONS[alias]
    if closest_name := _find_closest_name(name, distribution_names):
        return f"Did you mean `{closest_name}`?"
    return f"The distributions are: {', '.join(sorted(distribution_names))}."


def suggest_option(name: str, option_names: Sequence[str]) -> str:
    """Suggest the one of `option_names` that `name` is an alias or a misspelling of. Return "" if there is none."""
    aliases = _PARAMETER_ALIASES.get(_normalize_name(name), "").split()
    matching_options = [alias for alias in aliases if alias in option_names]
    closest_name = matching_options[0] if matching_options else _find_closest_name(name, option_names)
    return f"Did you mean `{closest_name}`?" if closest_name else ""


def is_constant_alias(name: str) -> bool:
    """Return whether `name` is a variant of `true`, `false` or `inf`, such as `TRUE`, `yes` or `Infinity`."""
    return _normalize_name(name) in _CONSTANT_SUGGESTIONS and len(name) > 1


def suggest_declaration(name: str, declared_names: Sequence[str], columns_by_table: Mapping[str, Sequence[str]]) -> str:
    """Return the fix for the undeclared `name`: a similar column or one of `declared_names`, or how to declare it.

    `columns_by_table` has the column names of each table, keyed by the table's description.
    """
    if advice := _CONSTANT_SUGGESTIONS.get(_normalize_name(name)):
        return advice
    column_names = [column for columns in columns_by_table.values() for column in columns]
    has_operator = any(character in name for character in "()*/^+")
    if has_operator and not _find_closest_name(name, column_names, _MIN_OPERATOR_NAME_SIMILARITY):
        advice = "If this is an expression, give it a name under `define`, and use that name here."
        return advice + _format_table_columns(columns_by_table)
    if closest_name := _find_closest_name(name, [*declared_names, *column_names]):
        backtick_hint = "" if format_identifier(closest_name) == closest_name else " Type the backticks too."
        return f"Did you mean `{closest_name}`?{backtick_hint}"
    if not columns_by_table:
        return "Declare an unknown under `prior`, a constant under `define`, or observations or a file under `data`."
    return f"Declare an unknown under `prior`, or a constant under `define`.{_format_table_columns(columns_by_table)}"


def _format_table_columns(columns_by_table: Mapping[str, Sequence[str]]) -> str:
    """Return one sentence per table in `columns_by_table`, after a space, listing up to `_MAX_LISTED_COLUMNS` names."""
    sentences = []
    for table, columns in columns_by_table.items():
        listed_columns = ", ".join(columns[:_MAX_LISTED_COLUMNS])
        if len(columns) > _MAX_LISTED_COLUMNS:
            listed_columns += f", and {len(columns) - _MAX_LISTED_COLUMNS:,} more"
        sentences.append(f" The columns of {table} are: {listed_columns}.")
    return "".join(sentences)
