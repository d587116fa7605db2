"""Random valid specs. Each generator derives the expected inference method from the documented contract."""

from dataclasses import dataclass, replace

import numpy as np
from oracle.case import Case, Likelihood
from oracle.reference_distributions import evaluate_text, find_identifiers


class RandomChoices:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_boolean(self, p):
        return self.rng.random() < p

    def draw_log_uniform(self, lower, upper):
        """Uniform in the logarithm, to three digits."""
        return round_to_three_digits(np.exp(self.rng.uniform(np.log(lower), np.log(upper))))

    def format_scale(self, sd):
        return self.choose_option(f"sd={sd}", f"var=({sd})^2", f"precision=1 / ({sd})^2")

    def draw_columns(self, size, levels="ab"):
        """Covariates of each kind. Every level of `g` occurs if there are rows enough."""
        rng = self.rng
        return {
            "x": rng.normal(size=size).round(2),
            "w": rng.uniform(0.3, 3, size).round(2),
            "n": rng.integers(1, self.choose_option(5, 30, 2000), size),
            "c": (rng.random(size) < 0.3).astype(int),
            "g": rng.permutation(np.resize(list(levels), size)),
        }


def round_to_three_digits(value):
    return float(f"{value:.3g}")


def add_observations(choices, case, true_values):
    """The case with observations drawn at these values of the unknowns, and without the columns that it ignores."""
    data = dict(case.data)
    for likelihood in case.likelihoods:
        spec = likelihood.spec
        for declaration in case.priors:
            spec = spec.replace(declaration, declaration.partition("[")[0])
        drawn = evaluate_text(spec, {**case.constants, **data, **true_values}).draw(case.size, choices.rng)
        drawn = drawn if drawn.dtype.kind == "i" else np.array([float(f"{y:.8g}") for y in drawn])
        if likelihood.name in data:
            drawn = np.where(evaluate_text(likelihood.condition, data), drawn, data[likelihood.name])
        data[likelihood.name] = drawn
    used = find_identifiers(
        " ".join(
            [
                *case.priors,
                *case.priors.values(),
                *(f"{likelihood.name} {likelihood.text}" for likelihood in case.likelihoods),
            ]
        )
    )
    return replace(case, data={name: column for name, column in data.items() if name in used})


@dataclass(frozen=True)
class LikelihoodTemplate:
    """A likelihood with a placeholder for a variable, and the prior class that is conjugate there."""

    spec: str
    domain: str
    conjugate: str | None = None
    censorable: bool = False
    """Whether it stays conjugate under right censoring."""
    scalable: bool = False
    """Whether its data stay representable when the slot is very large or very small."""


LIKELIHOOD_TEMPLATES = [
    LikelihoodTemplate("Poisson({})", "positive", "Gamma"),
    LikelihoodTemplate("Exponential(rate={})", "positive", "Gamma", True, True),
    LikelihoodTemplate("Exponential(scale={})", "positive", "InverseGamma", True, True),
    LikelihoodTemplate("Gamma(2.5, rate={})", "positive", "Gamma", scalable=True),
    LikelihoodTemplate("Gamma(w + 0.5, scale={})", "positive", "InverseGamma", scalable=True),
    LikelihoodTemplate("Weibull(1.7, rate={})", "positive", "Gamma", True, True),
    LikelihoodTemplate("Pareto(shape={}, scale=1.5)", "positive", "Gamma"),
    LikelihoodTemplate("InverseGamma(3.5, {})", "positive", "Gamma", scalable=True),
    LikelihoodTemplate("Laplace(0, {})", "positive", "InverseGamma", scalable=True),
    LikelihoodTemplate("Normal(x, precision={})", "positive", "Gamma"),
    LikelihoodTemplate("Normal(0, var={})", "positive", "InverseGamma", scalable=True),
    LikelihoodTemplate("LogNormal(0.5, var={})", "positive", "InverseGamma"),
    LikelihoodTemplate("LogNormal(x, precision={})", "positive", "Gamma"),
    LikelihoodTemplate("Uniform(0, {})", "positive", "Pareto", scalable=True),
    LikelihoodTemplate("Normal(0, sd={})", "positive", scalable=True),
    LikelihoodTemplate("Normal({0}, sd={0})", "positive", scalable=True),
    LikelihoodTemplate("Weibull({}, scale=2)", "positive"),
    LikelihoodTemplate("Weibull(0.8, scale={})", "positive", scalable=True),
    LikelihoodTemplate("Gamma({}, rate=2)", "positive"),
    LikelihoodTemplate("StudentT(4, 0, scale={})", "positive", scalable=True),
    LikelihoodTemplate("HalfNormal(sd={})", "positive", scalable=True),
    LikelihoodTemplate("HalfCauchy({})", "positive", scalable=True),
    LikelihoodTemplate("Lomax(shape=3, scale={})", "positive", scalable=True),
    LikelihoodTemplate("Beta({}, 2)", "positive"),
    LikelihoodTemplate("NegativeBinomial({}, 0.4)", "positive"),
    LikelihoodTemplate("ShiftedPoisson({}, 2)", "positive"),
    LikelihoodTemplate("Bernoulli({})", "unit", "Beta"),
    LikelihoodTemplate("Binomial(n, {})", "unit", "Beta"),
    LikelihoodTemplate("Binomial(12, {})", "unit", "Beta"),
    LikelihoodTemplate("Geometric({})", "unit", "Beta"),
    LikelihoodTemplate("NegativeBinomial(2.5, {})", "unit", "Beta"),
    LikelihoodTemplate("Mixture([Poisson(1), Poisson(6)], weights=[{0}, 1 - {0}])", "unit"),
    LikelihoodTemplate("Normal({}, sd=w * u)", "real", "Normal", scalable=True),
    LikelihoodTemplate("Normal({}, var=2 * u^2)", "real", "Normal", scalable=True),
    LikelihoodTemplate("Normal({}, precision=w / u^2)", "real", "Normal", scalable=True),
    LikelihoodTemplate("LogNormal({}, sd=0.7)", "real", "Normal"),
    LikelihoodTemplate("StudentT(3, {}, scale=u)", "real", scalable=True),
    LikelihoodTemplate("Cauchy({}, u)", "real", scalable=True),
    LikelihoodTemplate("Laplace({}, w * u)", "real", scalable=True),
    LikelihoodTemplate("Mixture([Normal({0}, sd=1), Normal({0}, sd=5)], weights=[9, 1])", "real"),
]

# For each domain of a slot: an expression of the unknown, the unknown's domain, and whether conjugacy survives.
LINKS = {
    "positive": [
        *[("{}", "positive", True)] * 5,
        ("w * {}", "positive", True),
        ("{} / 2", "positive", True),
        ("({0} + {0} * w)", "positive", True),
        ("({} + 0.5 * u)", "positive", False),
        ("u^2 / {}", "positive", False),
        ("sqrt(u * {})", "positive", False),
        ("{}^2 / u", "positive", False),
        ("u * exp({} / u)", "real", False),
    ],
    "unit": [
        *[("{}", "unit", True)] * 5,
        ("(1 - {})", "unit", False),
        ("0.8 * {}", "unit", False),
        ("(0.9 * {0} + 0.05 * (1 - {0}))", "unit", False),
        ("{}^w", "unit", False),
        ("inv_logit({} + x)", "real", False),
        ("normal_cdf({})", "real", False),
    ],
    "real": [
        *[("{}", "real", True)] * 3,
        ("(x * {} + u)", "real", True),
        ("(u - {} / w)", "real", True),
        ("where(c == 1, {0}, -{0})", "real", True),
        ("{}", "positive", False),
        ("u * log({} / u)", "positive", False),
    ],
}


def draw_simple_prior(choices, class_name, location, unit):
    """A prior of this kind, with its mass somewhere about the centre."""
    shape = choices.choose_option(1, 2, choices.draw_log_uniform(0.6, 8), choices.draw_log_uniform(3, 300))
    size = round_to_three_digits(abs(location) * choices.draw_log_uniform(0.6, 1.6))
    width = round_to_three_digits(unit * choices.draw_log_uniform(0.2, 20))
    prior_location = round_to_three_digits(location + unit * choices.rng.normal())
    return {
        "Gamma": choices.choose_option(
            f"Gamma({shape}, rate={round_to_three_digits(shape / size)})",
            f"Gamma({shape}, scale={round_to_three_digits(size / shape)})",
            choices.choose_option(f"Exponential(rate={round_to_three_digits(1 / size)})", f"Exponential(scale={size})"),
        ),
        "InverseGamma": f"InverseGamma({shape}, {round_to_three_digits(size * shape)})",
        "Pareto": f"Pareto(shape={choices.draw_log_uniform(0.7, 6)}, scale={round_to_three_digits(size / 2)})",
        "LogNormal": (
            f"LogNormal({round_to_three_digits(np.log(size))}, "
            f"{choices.format_scale(choices.draw_log_uniform(0.1, 2))})"
        ),
        "HalfNormal": f"HalfNormal({choices.format_scale(size)})",
        "HalfCauchy": f"HalfCauchy({size})",
        "Weibull": f"Weibull({choices.draw_log_uniform(0.7, 3)}, scale={size})",
        "Lomax": f"Lomax(shape={choices.draw_log_uniform(1, 6)}, scale={size})",
        "Beta": choices.choose_option(
            f"Beta({shape}, {choices.draw_log_uniform(0.9, 9)})", "Beta(1, 1)", f"Beta({shape}, {shape + 1})"
        ),
        "Normal": f"Normal({prior_location}, {choices.format_scale(width)})",
        "StudentT": f"StudentT({choices.draw_log_uniform(1.5, 9)}, {prior_location}, scale={width})",
        "Cauchy": f"Cauchy({prior_location}, {width})",
        "Laplace": f"Laplace({prior_location}, {width})",
    }[class_name]


PRIOR_CLASSES = {
    "positive": ("Gamma", "InverseGamma", "LogNormal", "HalfNormal", "HalfCauchy", "Weibull", "Lomax"),
    "unit": ("Beta",),
    "real": ("Normal", "StudentT", "Cauchy", "Laplace"),
}
IMPROPER = {
    "positive": ("LogFlat()", "Flat(lower=0)", "Gamma(0, rate=0)", "Gamma(0.5, rate=0)"),
    "unit": ("Beta(0, 1)", "Flat(lower=0, upper=1)"),
    "real": ("Flat()",),
}


def draw_prior(choices, domain, conjugate, location, unit):
    """A prior on this domain, and whether it is built from the conjugate kind."""
    class_name = (
        conjugate if conjugate and choices.draw_boolean(0.75) else choices.choose_option(*PRIOR_CLASSES[domain])
    )
    first, second = (draw_simple_prior(choices, class_name, location, unit) for _ in range(2))
    lower, upper = {
        "positive": (location * choices.draw_log_uniform(0.3, 1.1), location * choices.draw_log_uniform(1.7, 4)),
        "unit": (location * choices.draw_log_uniform(0.3, 0.9), (1 + location) / 2),
        "real": (
            location - unit * choices.draw_log_uniform(0.1, 3),
            location + unit * choices.draw_log_uniform(0.1, 3),
        ),
    }[domain]
    lower = round_to_three_digits(lower)
    upper = round_to_three_digits(upper)
    bounds = choices.choose_option(f"lower={lower}", f"upper={upper}", f"lower={lower}, upper={upper}")
    weights = f"weights=[{choices.draw_log_uniform(0.1, 3)}, {choices.draw_log_uniform(0.1, 3)}]"
    is_conjugate = class_name == conjugate
    improper = choices.choose_option(*IMPROPER[domain])
    return choices.choose_option(
        *[(first, is_conjugate)] * 5,
        (f"Truncated({first}, {bounds})", is_conjugate),
        (f"Mixture([{first}, {second}], {weights})", is_conjugate),
        (f"Mixture([Point({round_to_three_digits(location)}), {first}], {weights})", is_conjugate),
        (f"Mixture([Truncated({first}, {bounds}), {second}], {weights})", is_conjugate),
        (f"Uniform({lower}, {upper})", conjugate == "Beta"),
        (improper, conjugate in ("Beta", "Normal") or (improper == "LogFlat()" and "Gamma" in str(conjugate))),
    )


def _get_expected_method(is_exact):
    return "exact" if is_exact else "quadrature"


def generate_one_variable(choices):
    """Any likelihood, link and prior, with levels, censoring, `if` and a second line now and then."""
    template = choices.choose_option(*LIKELIHOOD_TEMPLATES)
    link, domain, is_link_conjugate = choices.choose_option(*LINKS[template.domain])
    unit = choices.choose_option(1.0, 1.0, 1e-9, 1e-3, 1e4, 1e10) if template.scalable else 1.0
    size = choices.choose_option(1, 2, 3, 5, 8, 8, 20, 60)
    true_values = {
        "positive": choices.draw_log_uniform(0.8, 4),
        "unit": choices.draw_log_uniform(0.1, 0.85),
        "real": choices.draw_log_uniform(0.1, 1.5),
    }[domain]
    name = "t[g]" if 2 < size < 20 and choices.draw_boolean(0.12) else "t"
    spec = template.spec.format(link.format(name))
    if (
        choices.draw_boolean(0.15)
        and template.domain != "unit"
        and not any(word in spec for word in ("Poisson", "Binomial", "Mix"))
    ):
        side = choices.choose_option("right", "right", "left")
        spec = f"Censored({spec}, {side}=c)"
        is_link_conjugate = is_link_conjugate and template.censorable and side == "right"
    likelihoods = [Likelihood("y", spec, choices.choose_option(*[None] * 6, "x > -0.5", 'g == "a"'))]
    if unit == 1 and choices.draw_boolean(0.2):
        other = choices.choose_option(
            *(
                candidate
                for candidate in LIKELIHOOD_TEMPLATES
                if candidate.domain == domain and "Uniform" not in candidate.spec
            )
        )
        is_link_conjugate = is_link_conjugate and other.conjugate == template.conjugate
        likelihoods.append(Likelihood("z", other.spec.format(name)))
    elif choices.draw_boolean(0.1):
        likelihoods = [Likelihood("y", spec, "x > 0"), Likelihood("y", spec, "x <= 0")]
    prior, is_conjugate = draw_prior(
        choices, domain, template.conjugate if is_link_conjugate else None, true_values * unit, unit
    )
    derived = {"positive": ("sqrt(t)", "1 / t", "log(t)"), "unit": ("t / (1 - t)", "1 - t"), "real": ("3 * t - u",)}
    derived_expressions = (choices.choose_option(*derived[domain]),) if name == "t" else ('t["a"] - t["b"]',)
    case = Case(
        choices.draw_columns(size),
        {name: prior},
        likelihoods,
        _get_expected_method(is_conjugate),
        {"u": unit},
        derived=derived_expressions,
    )
    return add_observations(choices, case, {"t": true_values * unit})


def generate_two_variables(choices):
    spec, first, second = choices.choose_option(
        ("Normal(a, sd=b)", "real", "positive"),
        ("LogNormal(a, precision=b)", "real", "positive"),
        ("StudentT(5, a, scale=b)", "real", "positive"),
        ("Gamma(a, rate=b)", "positive", "positive"),
        ("Censored(Weibull(a, scale=b), right=c)", "positive", "positive"),
        ("Weibull(a, rate=b)", "positive", "positive"),
        ("Poisson(a * w + b)", "positive", "positive"),
        ("Poisson(a * b)", "unit", "positive"),
        ("Poisson(b * exp(a * x))", "real", "positive"),
        ("Poisson(where(x > 0, a, b))", "positive", "positive"),
        ("Exponential(rate=b * a^c)", "positive", "positive"),
        ("Binomial(8, inv_logit(a + b * x))", "real", "real"),
        ("Binomial(20, a * b + 0.1 * (1 - a))", "unit", "unit"),
        ("NegativeBinomial(b, a)", "unit", "positive"),
        ("Normal(a * b * x, sd=1)", "real", "positive"),
    )
    true_values = {"a": choices.draw_log_uniform(0.5, 0.8), "b": choices.draw_log_uniform(0.5, 0.8)}
    priors = {
        name: draw_prior(choices, domain, PRIOR_CLASSES[domain][0], true_values[name], 1.0)[0]
        if choices.draw_boolean(0.3)
        else draw_simple_prior(choices, PRIOR_CLASSES[domain][0], true_values[name], 1.0)
        for name, domain in (("a", first), ("b", second))
    }
    case = Case(
        choices.draw_columns(choices.choose_option(4, 7)),
        priors,
        [Likelihood("y", spec)],
        "quadrature",
        derived=("a + b",),
    )
    return add_observations(choices, case, true_values)


def _list_scale_templates(name):
    return f"var={name} * {{}}", f"sd={name} * sqrt({{}})", f"var={name}^2 * {{}}"


def _draw_scale(choices, name):
    """A spread in one of its spellings, `{}` being a factor on the variance; its prior; and if that is conjugate."""
    shape = choices.draw_log_uniform(0.8, 6)
    size = choices.draw_log_uniform(0.3, 4)
    return choices.choose_option(
        (f"var={{}} * {name}", f"InverseGamma({shape}, {size} * u^2)", True),
        (f"sd=sqrt({name} * {{}})", f"InverseGamma({shape}, {size} * u^2)", True),
        (f"precision={name} / {{}}", f"Gamma({shape}, rate={size} * u^2)", True),
        choices.choose_option(*((text, "LogFlat()", True) for text in _list_scale_templates(name))),
        (
            f"sd={name} * sqrt({{}})",
            choices.choose_option(f"HalfCauchy({size} * u)", f"Gamma({shape}, scale={size} * u)"),
            False,
        ),
        (f"sd={name} * sqrt({{}})", f"Normal({size} * u, sd=u)", False),
        (
            f"var={name} * {{}}",
            choices.choose_option(f"Exponential(scale={size} * u^2)", f"Uniform(0, {9 * size} * u^2)"),
            False,
        ),
    )


def generate_regression(choices):
    """Normal means that are linear in some unknowns, with every constant in units of `u`."""
    size = choices.choose_option(1, 3, 6, 9, 14)
    data = choices.draw_columns(size, choices.choose_option("ab", "abc", "abcd"))
    data["h"] = choices.rng.choice(list("pqr"), size)
    data["r"] = np.where(data["g"] < "c", "north", "south")
    terms = ["a", "b * x", "d * log(w)", "e[g]", "f[h]", "k[g] * x", "m[g, h]", "b2 * (2 * x)", "b3 * x * w / 4"]
    terms = [terms[i] for i in choices.rng.choice(len(terms), choices.choose_option(1, 2, 2, 3, 4), replace=False)]
    scale_template, scale_prior, is_exact = (
        _draw_scale(choices, "s") if choices.draw_boolean(0.7) else ("var={} * u^2", None, True)
    )
    priors = {"s": scale_prior} if scale_prior else {}
    linear = []
    has_scaled_priors = choices.draw_boolean(0.6)
    for declaration in (term.partition(" *")[0] for term in terms):
        location = f"{round_to_three_digits(choices.rng.normal())} * u"
        factor = choices.choose_option(choices.draw_log_uniform(0.1, 100), 1e8, 1e-8, 2.0, 2.0)
        if "a" in priors and choices.draw_boolean(0.3):
            location = choices.choose_option("a", "0.5 * a - u")
        elif declaration == "e[g]" and choices.draw_boolean(0.4):
            location = "top[r]"
            priors["top[r]"] = f"Normal(0, {scale_template.format(3)})"
            linear.append("top")
        if "[" in declaration and "tau" not in priors and choices.draw_boolean(0.4 if "s" not in priors else 0.08):
            group_scale_template, priors["tau"], _ = _draw_scale(choices, "tau")
            prior = f"Normal({location}, {group_scale_template.format(1)})"
            is_exact = False
        elif choices.draw_boolean(0.25) and "top" not in location:
            prior = "Flat()"
        elif has_scaled_priors:
            prior = f"Normal({location}, {scale_template.format(factor)})"
        else:
            prior = f"Normal({location}, sd={factor**0.5:.3g} * u)"
            is_exact = is_exact and not scale_prior
        priors[declaration] = prior
        linear.append(declaration.partition("[")[0])
    mean = choices.choose_option(" + ", " - ").join(terms) + choices.choose_option("", "", " + w * u")
    likelihoods = [
        Likelihood(
            "y",
            f"Normal({mean}, {scale_template.format(choices.choose_option(1, 1, 'w'))})",
            choices.choose_option(*[None] * 5, "w > 0.8"),
        )
    ]
    if choices.draw_boolean(0.2):
        likelihoods.append(Likelihood("z", f"Normal({terms[0]}, {scale_template.format(2)})"))
    case = Case(data, priors, likelihoods, _get_expected_method(is_exact), {"u": 1.0}, tuple(linear))
    first, last = (next(iter(case.list_scalars(term.partition(" *")[0]))) for term in (terms[0], terms[-1]))
    case = replace(case, derived=(f"2 * {first} - {last} + u",))
    case = add_observations(choices, case, {"s": 1.0, **{name: choices.rng.normal() for name in linear}})
    return convert_units(case, choices.choose_option(1.0, 1.0, 1e-7, 1e9))


def convert_units(case, unit):
    """A regression with its responses and constants in another unit."""
    factor = unit / case.constants["u"]
    scaled = {likelihood.name: case.data[likelihood.name] * factor for likelihood in case.likelihoods}
    return replace(case, data={**case.data, **scaled}, constants={"u": unit})


def generate_hierarchy(choices):
    """Levels that share a prior with unknown parameters, one row each."""
    size = choices.choose_option(2, 4, 7)
    data = choices.draw_columns(size, "abcdefg")
    data["n"] = choices.rng.integers(1, 40, size)
    priors = {
        "m": draw_simple_prior(choices, "Beta", 0.4, 1.0),
        "k": f"Gamma({choices.draw_log_uniform(2, 5)}, scale={choices.draw_log_uniform(1, 5)})",
    }
    if choices.draw_boolean(0.6):
        name = choices.choose_option("m", "k")
        constants = {name: {"m": 0.4, "k": 6.0}[name]}
        del priors[name]
    else:
        constants = {}
    level, spec, marginal, conditional = choices.choose_option(
        ("Beta(m * k, (1 - m) * k)", "Binomial(n, p[g])", "BetaBinomial(n, m * k, (1 - m) * k)", "beta"),
        ("Gamma(k, rate=k / m)", "Poisson(n * p[g])", "NegativeBinomial(k, k / (k + m * n))", "counts"),
        ("Gamma(k, scale=m)", "Exponential(rate=p[g])", "Lomax(shape=k, scale=1 / m)", "times"),
        ("Bernoulli(m)", "Poisson(1 + k * p[g])", "Mixture([Poisson(1), Poisson(1 + k)], [1 - m, m])", "class"),
    )
    case = Case(data, {**priors, "p[g]": level}, [Likelihood("y", spec)], "quadrature", constants)
    case = add_observations(choices, case, {"p": choices.rng.uniform(0.1, 0.7, size), "k": 6.0})
    first = np.argmin(data["g"])
    y = case.data["y"][first]
    n = data["n"][first]
    conditional = {
        "beta": f"Beta(m * k + {y}, (1 - m) * k + {n - y})",
        "counts": f"Gamma(k + {y}, rate=k / m + {n})",
        "times": f"Gamma(k + 1, rate=1 / m + {y})",
        "class": f"Bernoulli(inv_logit(log(m / (1 - m)) + {y} * log1p(k) - k))",
    }[conditional]
    collapsed = replace(
        case, priors=priors, likelihoods=[Likelihood("y", marginal)], conditionals={'p["a"]': conditional}
    )
    return replace(case, collapsed=collapsed)


def generate_discrete(choices):
    """A discrete unknown, alone or beside a continuous one."""
    size = choices.choose_option(1, 1, 3, 6)
    data = {**choices.draw_columns(size), "i": np.arange(1, size + 1)}
    count = choices.choose_option(
        "Poisson(14)", "DiscreteUniform(0, 60)", "ShiftedPoisson(9, 3)", "NegativeBinomial(4, 0.25)"
    )
    count = choices.choose_option(count, count, "Truncated(Poisson(14), lower=5, upper=30)", "Binomial(40, 0.3)")
    population_prior = choices.choose_option(
        "BetaBinomial(30, 2, 3)", "DiscreteUniform(0, 30)", "BetaBinomial(25, 1, 1)"
    )
    priors, spec = choices.choose_option(
        ({"k": count}, "Binomial(k, 0.4)"),
        ({"k": count}, "Binomial(k, w / 4)"),
        ({"k": count, "a": "Beta(4, 5)"}, "Binomial(k, a)"),
        ({"k": count}, "Normal(k, sd=w)"),
        ({"k[g]": "Poisson(14)"}, "Binomial(k[g], 0.3)"),
        ({"k[g]": "DiscreteUniform(0, 60)"}, "Mixture([Normal(k[g], sd=1), Normal(k[g] - 30, sd=1)], weights=[1, 1])"),
        ({"k": count}, "Poisson(k * w + 0.1)"),
        ({"k": population_prior}, "Hypergeometric(population=30, successes=k, draws=7)"),
        ({"k": "DiscreteUniform(1, 6)", "a": "Gamma(2, rate=1)"}, "Poisson(where(i <= k, a, 5))"),
        ({"k": "DiscreteUniform(0, 6)", "a": "Normal(0, sd=3)"}, "Normal(a * (i > k), sd=1)"),
        ({"k": "Bernoulli(0.3)", "a": "Normal(0, sd=2)"}, "Normal(k * a * x, sd=1)"),
    )
    conjugate = (priors, spec) == ({"k": "Poisson(14)"}, "Binomial(k, 0.4)") or "BetaBinomial(30" in str(priors)
    derived = ("2 * k + 1",) if "k" in priors else ()
    case = Case(data, priors, [Likelihood("y", spec)], _get_expected_method(conjugate and size == 1), derived=derived)
    return add_observations(choices, case, {"k": 3 if "i " in spec or "k * a" in spec else 12, "a": 0.45})


GENERATORS = [
    *[generate_one_variable] * 11,
    *[generate_regression] * 5,
    generate_two_variables,
    generate_hierarchy,
    *[generate_discrete] * 2,
]


def generate_case(seed):
    return GENERATORS[seed % len(GENERATORS)](RandomChoices(seed))
