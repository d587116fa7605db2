"""Generate random specs and tables. Most are well-formed, so that many produce a report; some have invalid parts."""

import re

TABLE = {
    "real": [1.5, -0.3, 2.2, 0.7, 3.1, -1.2],
    "size": [0.5, 2.5, 1.25, 4.0, 0.75, 3.0],
    "count": [0, 3, 1, 7, 2, 2],
    "flag": [1, 0, 0, 1, 1, 0],
    "unit": [0.2, 0.9, 0.5, 0.35, 0.6, 0.75],
    "trials": [10, 12, 9, 20, 7, 15],
    "arm": ["a", "b", "a", "c", "b", "a"],
    "site": ["x", "x", "y", "y", "x", "y"],
}
VALID_VALUES = {
    "real": ["0", "1", "-2.5", "10"],
    "size": ["1", "2", "0.5", "30"],
    "unit": ["0.5", "0.1", "0.95"],
    "count": ["1", "3", "20", "25"],
    "flag": ["0", "1"],
}
ARBITRARY_EXPRESSIONS = [
    *["0", "-1", "1e-300", "1e300", "1e15", "1e-9", "inf", "-inf", "0/0", "0.5", "true", "pi", "2^70"],
    *['"a"', '""', "[]", "[1]", "[1, 2]", "[[1, 0], [0, 1]]", '["a", "b"]', "nobody", "data", "data.real"],
    *["Beta(1, 1)", "mean(real)", "sd(size)", "summary(n=3)", "[real, size]", "real[2]", *TABLE],
]
# Each placeholder, such as {real}, becomes an expression with values of that type.
DISTRIBUTIONS = {
    "real": [
        "Normal({real}, sd={size})", "Normal({real}, var={size})", "Normal({real}, precision={size})",
        "StudentT({size}, {real}, scale={size})", "Cauchy({real}, {size})", "Laplace({real}, {size})",
        "Uniform(-5, 5 + {size})", "Flat()",
    ],
    "size": [
        "Gamma({size}, rate={size})", "Gamma({size}, scale={size})", "Exponential(rate={size})",
        "InverseGamma({size}, {size})", "LogNormal({real}, sd={size})", "Weibull({size}, scale={size})",
        "HalfNormal(sd={size})", "HalfCauchy({size})", "Pareto(shape={size}, scale=0.25)", "Uniform(0, {size})",
        "Lomax(shape={size}, scale={size})", "LogFlat()", "Elicit(Gamma, lower=0.2, upper=k)",
    ],
    "unit": ["Beta({size}, {size})", "Beta({size}, {size})", "Uniform(0, 1)", "Elicit(Beta, lower=0.05, upper=0.9)"],
    "count": [
        "Poisson({size})", "Binomial(trials, {unit})", "Binomial({count}, {unit})", "Geometric({unit})",
        "NegativeBinomial({size}, {unit})", "BetaBinomial({count}, {size}, {size})", "DiscreteUniform(0, {count})",
        "ShiftedPoisson({size}, 0)", "Hypergeometric(population=40, successes={count}, draws=10)",
    ],
    "flag": ["Bernoulli({unit})"],
}  # fmt: skip
WRAPPERS = [
    "Truncated({0}, lower={real})", "Truncated({0}, upper={size})", "Mixture([{0}, {1}], weights=[{size}, 1])",
    "Mixture([{0}, Point({unit})])",
]  # fmt: skip
CENSORINGS = ["Censored({0}, right=flag)", "Censored({0}, left=1 - flag)"]
LINKS = {
    "real": ["{real} + {real} * real", "log({size})", "logit({unit})", "{real} - {real}", "where(flag, {real}, 0)"],
    "size": ["{size} * size", "exp({real})", "sqrt({size})", "1 / {size}", "{size} + {size}", "abs({real})^2"],
    "unit": ["inv_logit({real})", "1 - {unit}", "{unit} * {unit}", "normal_cdf({real})"],
    "count": ["{count} + 1"],
    "flag": ["{real} > 0"],
}
VECTORS = [
    ['prior w ~ Dirichlet([{size}, 1, 2], labels=["a", "b", "c"])', "likelihood arm ~ Categorical(w)"],
    ["prior w ~ Dirichlet([1, {size}])", "define v = [count, trials - count]", "likelihood v ~ Multinomial(trials, w)"],
    [
        "prior S ~ InverseWishart(2 + {size}, [[{size}, 0], [0, 1]])",
        "prior w ~ MultivariateNormal([0, {real}], cov=S / {size})",
        "define v = [real, size]",
        "likelihood v ~ MultivariateNormal(w, cov=S)",
    ],
    ["prior w ~ MultivariateNormal([0, 0], cov=[[{size}, 0], [0, 4]])",
     "likelihood unit ~ Normal(dot(w, [1, size]), sd={size})"],
]  # fmt: skip
# {d} is a distribution, {u} a variable, {y} an observed name, {e} an event, {v} a value query and {q} any query.
RANDOM_QUANTITIES = [
    "{u}", "{u}", "{u}", "posterior({u})", "prior({u})", "predictive({y})", "prior_predictive({y})", "plug_in({y})",
    "predictive({y}, repeat={count})", "predictive({y}, trials={count})",
    'predictive({y}, arm="new")', "{u} / {u} - 1", "exp({u})", "{u} * {u}", "{u} - prior({u})",
]  # fmt: skip
EVENTS = ["{d} > {real}", "{d} < {d}", "0 < {d} <= {size}", "{u} == {unit}", "{u} != {unit}", "not ({e}) or {e}"]
VALUES = [
    "mean({d})", "sd({d})", "median({d})", "mode({d})", "quantile({d}, {unit})", "density({d}, {real})", "P({e})",
    "P({e}, given={e})", "estimate({d}, loss=absolute)", "{v} - {v}",
]  # fmt: skip
QUERIES = [
    "{d}", "{d}", "{d}", "{v}", "{v}", "{v}", "interval({d}, level={unit})", "interval({d}, method=hpd)",
    "interval({d}, method=shortest)", "interval({d}, method=centered)", "evidence()",
    "bayes_factor({e}, {e})", "best({u}, goal=min)", "check({y}, statistic=sd)",
    "classical({u})", "trajectory({u}, every={count})", "sensitivity({q}, k=[1, {size}])", "draws({d}, n={count})",
    "require({v} > {unit})", "quantile({d}, [0, 0.5, 1])", "P(after({v}, predictive({y}, repeat=2)) > 0.5)",
]  # fmt: skip
MODEL_COMPARISON_QUERIES = ["compare()", "bayes_factor(m1, m2)", "average({u})", "mean(average(predictive({y})))"]
_TOKEN_PATTERN = re.compile(r"\w+(?:\.\d+)?|\s+|.")
_REPLACEMENT_TOKENS = [
    *ARBITRARY_EXPRESSIONS,
    *"()[],=~+-*/^<>:.#`\"'{}\n\t",
    " if ",
    " and ",
    " not ",
    "  ",
    "prior",
    "mean",
    "Normal",
    "sd=",
    "é",
]


class SpecGenerator:
    """Generates one .bayes spec. With `arbitrary_probability`, an expression ignores its required type."""

    def __init__(self, random, arbitrary_probability):
        self.random = random
        self.arbitrary_probability = arbitrary_probability
        self.variables = {}
        self.observed = []
        self.priors = []

    def draw_boolean(self, probability):
        return self.random.random() < probability

    def fill_template(self, templates, max_new_variables=0):
        """Choose one of `templates` and fill its placeholders, declaring up to `max_new_variables` variables."""
        max_variable_count = len(self.variables) + max_new_variables
        return re.sub(
            r"\{([a-z]+)\}",
            lambda placeholder: self.generate_fragment(placeholder[1], max_variable_count),
            self.random.choice(templates),
        )

    def generate_fragment(self, value_type, max_variable_count):
        if self.draw_boolean(self.arbitrary_probability):
            return self.random.choice([*ARBITRARY_EXPRESSIONS, *self.variables])
        if value_type in VALID_VALUES:
            return self.generate_expression(value_type, max_variable_count - len(self.variables))
        names = [name.replace("[arm]", self.random.choice(["", '["a"]'])) for name in self.variables] or ["k"]
        choices = {
            "u": names,
            "y": self.observed or ["real"],
            "d": RANDOM_QUANTITIES,
            "e": EVENTS,
            "v": VALUES,
            "q": QUERIES,
        }
        return self.fill_template(choices[value_type])

    def generate_expression(self, value_type, max_new_variables):
        if max_new_variables > 0 and self.draw_boolean(0.2):
            return f"({self.fill_template(LINKS[value_type], max_new_variables)})"
        if max_new_variables > 0 and self.draw_boolean(0.9):
            return self.declare_variable(value_type, max_new_variables - 1)
        return "k" if value_type == "size" and self.draw_boolean(0.2) else self.random.choice(VALID_VALUES[value_type])

    def declare_variable(self, value_type, max_new_variables):
        name = f"u{len(self.variables)}" + self.random.choice(["", "", "", "", "[arm]", "[arm]", "[arm, site]"])
        self.variables[name] = value_type
        distribution = self.generate_distribution(value_type, max_new_variables if self.draw_boolean(0.3) else 0)
        self.priors.append(f"prior {name} ~ {distribution}")
        return name

    def generate_distribution(self, value_type, max_new_variables):
        base_distribution = self.fill_template(DISTRIBUTIONS[value_type], max_new_variables)
        if self.draw_boolean(0.85):
            return base_distribution
        return self.fill_template(WRAPPERS).format(base_distribution, self.fill_template(DISTRIBUTIONS[value_type]))

    def generate_model(self, value_type):
        self.priors = []
        self.observed = [value_type]
        condition = (
            self.fill_template([" if flag", ' if site == "x"', " if real > {real}"]) if self.draw_boolean(0.15) else ""
        )
        distribution = self.generate_distribution(value_type, self.random.choice([1, 1, 1, 2]))
        if self.draw_boolean(0.08):
            distribution = self.fill_template(CENSORINGS).format(distribution)
        return [*self.priors, f"likelihood {value_type} ~ {distribution}{condition}"]

    def generate_data(self, value_type):
        row_count = self.random.choice([6, 6, 6, 6, 3, 1, 0])
        lists = {name: str(values[:row_count]).replace("'", '"') for name, values in TABLE.items()}
        if self.draw_boolean(0.1):
            lists[value_type] = self.fill_template(
                ["summary(n={count}, mean={unit}, sd={size})", "summary(n=9, sum={count})", "1"]
            )
        elif self.draw_boolean(0.15):
            lists[value_type] = (
                f"[{', '.join([self.fill_template([f'{{{value_type}}}']).replace('k', '1')] * row_count)}]"
            )
        return [f"data {name} = {values}" for name, values in lists.items()]

    def generate_spec(self):
        value_type = self.random.choice(list(DISTRIBUTIONS))
        lines = [*self.generate_data(value_type), "define k = 2"]
        if self.draw_boolean(0.15):
            lines.append(self.random.choice(["by site", "by arm", "by site, arm"]))
        if self.draw_boolean(0.1):
            lines += [self.fill_template([line]) for line in self.random.choice(VECTORS)]
            self.variables = dict.fromkeys(["w", "w[1]"])
            self.observed = [lines[-1].split()[1]]
        elif self.draw_boolean(0.15):
            for name in ("m1", "m2"):
                self.variables = {}
                lines += [f"model {name} {{", *self.generate_model(value_type), "}"]
            lines.append(f"query rivals = {self.fill_template(MODEL_COMPARISON_QUERIES)}")
        else:
            lines += self.generate_model(value_type)
        lines += [f"query q{i} = {self.fill_template(QUERIES)}" for i in range(self.random.choice([0, 1, 1, 1, 2]))]
        return "\n".join(lines) + "\n"


def generate_spec(random):
    return SpecGenerator(random, random.choice([0, 0, 0.03, 0.1])).generate_spec()


def mutate_text(random, text):
    """Return `text` with one or two mutations: a token or a line is dropped, repeated, moved or replaced."""
    for _ in range(random.choice([1, 1, 2])):
        tokens = text.splitlines(keepends=True) if random.random() < 0.2 else _TOKEN_PATTERN.findall(text)
        if tokens:
            index = random.choice([i for i, token in enumerate(tokens) if token != " "] or [0])
            similar_tokens = [token for token in tokens if token.isidentifier() == tokens[index].isidentifier()]
            replacements = [
                "",
                tokens[index] * 2,
                random.choice(similar_tokens),
                random.choice(similar_tokens),
                random.choice(_REPLACEMENT_TOKENS),
            ]
            tokens[index] = random.choice(ARBITRARY_EXPRESSIONS if tokens[index][0].isdigit() else replacements)
        text = "".join(tokens)
    return text


def generate_csv(random):
    """Return `TABLE` as the bytes of a delimited file, with some unusual fields and mutations."""
    unusual_fields = [
        "",
        "NA",
        " ",
        "nan",
        "1e999",
        "-0",
        "1,5",
        "1.000",
        "yes",
        '"',
        "\0",
        "1e308",
        "1e-320",
        "Total",
        "é",
        "\n",
    ]
    rows = [list(TABLE), *(list(map(str, row)) for row in zip(*TABLE.values(), strict=True))]
    for _ in range(random.choice([0, 1, 1, 2, 8])):
        random.choice(rows[1:])[random.randrange(len(TABLE))] = random.choice(unusual_fields)
    delimiter = random.choice(",,;\t")
    newline = random.choice(["\n", "\r\n"])
    text = "".join(delimiter.join(row) + newline for row in rows)
    text = mutate_text(random, text) if random.random() < 0.3 else text
    return text.encode(random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "windows-1252"]))


def replace_data_with_file(spec, path):
    """Return `spec` with the file at `path` instead of its inline lists."""
    return f'data "{path}"\n' + re.sub(r"(?m)^data .*\n", "", spec)
