"""The reference posterior of a case: dense least squares for variables in normal means, and a grid for the others."""

import numpy as np
from oracle.grid import Axis, Grid, UnresolvedError
from oracle.reference_distributions import Censored, ScipyDistribution, evaluate_text, find_identifiers
from scipy import stats


class Levels:
    """An indexed unknown: `values` has the levels along its last axis."""

    def __init__(self, labels, values):
        self.labels = [tuple(item.values()) for item in labels]
        self.values = values

    def __getitem__(self, keys):
        columns = np.broadcast_arrays(*map(np.atleast_1d, keys if isinstance(keys, tuple) else [keys]))
        return self.values[..., [self.labels.index(level) for level in zip(*columns, strict=True)]]


def _get_variable_name(declaration):
    return declaration.partition("[")[0]


class ReferencePosterior:
    """`marks` gives values of each scalar at which the grid must have an edge, so that a CDF there is accurate."""

    def __init__(self, case, breakpoints, is_fine=False):
        self.case = case
        self.gridded = {}
        self.linear = {}
        for declaration, spec in case.priors.items():
            target = self.linear if _get_variable_name(declaration) in case.linear else self.gridded
            target.update(
                {scalar: (spec, self._find_row(labels)) for scalar, labels in case.list_scalars(declaration).items()}
            )
        self.proper = not any(word in spec for spec in case.priors.values() for word in ("Flat", "rate=0)", "Beta(0,"))
        axes = {}
        for scalar, (spec, row) in self.gridded.items():
            # Only a prior's support and rough place matter here, so the unknowns in it may have any valid value.
            prior = evaluate_text(
                spec, {**{_get_variable_name(item): 0.5 for item in case.priors}, **case.constants, **row}
            )
            axes[scalar] = Axis(
                prior, [*breakpoints.get(scalar, ()), *self._list_kinks()], case.constants.get("u", 1.0)
            )
        self.grid = Grid(axes, self._compute_log_joint, is_fine)
        self.log_evidence = self.grid.log_total
        self.truncated_mass = self.grid.weights[self.grid.outermost].sum()
        """About how much of the mass lies beyond the grid."""
        self.kept = self.grid.weights > 1e-200
        self.weights = self.grid.weights[self.kept]
        self.nodes = {scalar: x[self.kept] for scalar, x in self.grid.values.items()}

    def _find_row(self, labels):
        """The data in the first row that has these labels."""
        data = self.case.data
        rows = [i for i in range(self.case.size) if all(data[column][i] == labels[column] for column in labels)]
        return {name: column[rows[0]] for name, column in data.items()} if rows else {}

    def _list_kinks(self):
        nonsmooth_likelihoods = [
            likelihood
            for likelihood in self.case.likelihoods
            if "Laplace" in likelihood.spec or "Uniform" in likelihood.spec
        ]
        return [y for likelihood in nonsmooth_likelihoods for y in self.case.data[likelihood.name]]

    def _build_values(self, nodes):
        """Each unknown as (nodes, basis, rows). The linear ones are 0 and then i times each unit vector, so that an
        expression's real part is its intercept and its imaginary parts are its coefficients."""
        basis = 1j * np.eye(len(self.linear) + 1)[None, :, 1:]
        scalars = {scalar: x[:, None, None] for scalar, x in nodes.items()}
        scalars.update({scalar: basis[..., [i]] for i, scalar in enumerate(self.linear)})
        values = dict(self.case.constants)
        for declaration in self.case.priors:
            levels = self.case.list_scalars(declaration)
            stacked = np.concatenate([scalars[scalar] for scalar in levels], axis=-1)
            values[_get_variable_name(declaration)] = (
                Levels(levels.values(), stacked) if "[" in declaration else stacked
            )
        return values

    def _iterate_factors(self, values):
        """Yield the distribution and the observed value of each likelihood and each linear variable's prior."""
        for likelihood in self.case.likelihoods:
            rows = evaluate_text(likelihood.condition, self.case.data) if likelihood.condition else slice(None)
            data = {name: column[rows] for name, column in self.case.data.items()}
            if len(data[likelihood.name]):
                yield evaluate_text(likelihood.spec, {**values, **data}), data[likelihood.name]
        for scalar, (spec, row) in self.linear.items():
            if spec != "Flat()":
                yield evaluate_text(spec, {**values, **row}), evaluate_text(scalar, values)

    def _compute_log_joint(self, nodes, is_atom):
        values = self._build_values(nodes)
        total = 0.0
        for scalar, (spec, row) in self.gridded.items():
            density = evaluate_text(spec, {**values, **row}).log_density(nodes[scalar][:, None, None])
            total += np.where(is_atom[scalar], 0.0, density[:, 0, 0])
        if self.linear:
            return total + self._solve_least_squares(values)[0]
        return total + sum(
            np.sum(distribution.log_density(y), axis=-1).ravel() for distribution, y in self._iterate_factors(values)
        )

    def _solve_least_squares(self, values):
        """The log integral over the linear unknowns, and the triangle [R, z] with R (theta - mean) standard normal."""
        size = len(self.linear)
        blocks = []
        log_integral = 0.0
        count = max(
            (len(values[_get_variable_name(scalar)]) for scalar in self.gridded if "[" not in scalar), default=1
        )
        for distribution, y in self._iterate_factors(values):
            residuals = (y - distribution.location_scale["loc"]) / distribution.location_scale["scale"]
            residuals = np.broadcast_to(residuals, (count, size + 1, residuals.shape[-1]))
            blocks.append(np.concatenate([residuals[:, 1:].imag, -residuals[:, :1].real], axis=1))
            scale = np.broadcast_to(distribution.location_scale["scale"], residuals.shape)[:, 0]
            log_integral -= np.log(scale * np.sqrt(2 * np.pi)).sum(axis=-1)
        rows = np.concatenate([*blocks, np.zeros((count, size + 1, size + 1))], axis=2).swapaxes(1, 2)
        # Householder's method keeps the precision of small rows only if the large ones come first.
        order = np.argsort(-np.abs(rows[..., :size]).max(axis=-1), axis=1)
        triangle = np.linalg.qr(np.take_along_axis(rows, order[..., None], axis=1), mode="r")
        diagonal = np.abs(np.diagonal(triangle, axis1=1, axis2=2))
        if not self.proper and (diagonal[:, :size] <= 1e-11 * np.abs(triangle).max(axis=1)[:, :size]).any(axis=1).all():
            raise SingularSystemError
        log_integral += (
            size * np.log(2 * np.pi) / 2 - np.log(diagonal[:, :size]).sum(axis=1) - diagonal[:, size] ** 2 / 2
        )
        return log_integral, triangle[:, :size]

    def _build_normal(self, location, noise, values):
        """Build the distribution at each node of the linear `location` plus independent normal `noise`."""
        triangle = self._solve_least_squares(values)[1]
        location = np.broadcast_to(location, (len(triangle), len(self.linear) + 1, 1))
        loadings = np.linalg.solve(triangle[..., :-1].swapaxes(1, 2), location[:, 1:].imag)[..., 0]
        mean = location[:, 0, 0].real + (loadings * triangle[..., -1]).sum(axis=1)
        variance = (loadings**2).sum(axis=1) + np.ravel(noise) ** 2
        return ScipyDistribution(stats.norm, loc=mean[:, None, None], scale=np.sqrt(variance)[:, None, None])

    def posterior(self, text):
        values = self._build_values(self.nodes)
        if text in self.case.conditionals:
            return Marginal(self, evaluate_text(self.case.conditionals[text], values))
        if find_identifiers(text) & set(self.case.linear):
            return Marginal(self, self._build_normal(evaluate_text(text, values), 0.0, values))
        return Marginal(
            self, NodeValues(evaluate_text(text, values), not all(axis.panel_count for axis in self.grid.axes.values()))
        )

    def predictive(self, likelihood, row):
        values = self._build_values(self.nodes)
        distribution = evaluate_text(likelihood.spec, {**values, **row})
        distribution = distribution.base if isinstance(distribution, Censored) else distribution
        return Marginal(
            self,
            self._build_normal(distribution.location_scale["loc"], distribution.location_scale["scale"], values)
            if self.linear
            else distribution,
        )


class SingularSystemError(UnresolvedError):
    """Some combination of the linear unknowns has a flat posterior."""


class NodeValues:
    """A quantity that is deterministic at each node."""

    def __init__(self, value, discrete):
        self.value = value
        self.discrete = discrete

    def cdf(self, x):
        return self.value <= x

    def moments(self):
        return self.value, 0.0


class Marginal:
    """The mixture of `conditional` distributions over the nodes of a grid."""

    def __init__(self, reference, conditional):
        self.reference = reference
        self.conditional = conditional

    def _weight_values(self, values):
        return self.reference.weights * np.ravel(values)

    def cdf(self, x):
        return self._weight_values(self.conditional.cdf(x)).sum()

    def density(self, x):
        return self._weight_values(np.exp(self.conditional.log_density(x))).sum()

    def _compute_expectation(self, values):
        """Return the expectation of `values`, or NaN if the outermost nodes contribute too much of it."""
        contributions = self._weight_values(values)
        is_outermost = self.reference.grid.outermost[self.reference.kept] | (self.reference.weights < 1e-150)
        return (
            contributions.sum()
            if np.abs(contributions[is_outermost]).sum() <= 1e-11 * np.abs(contributions).sum() < np.inf
            else np.nan
        )

    def moments(self):
        means, variances = self.conditional.moments()
        # Where tails cancel by symmetry, a mean exists only if the sd at each node has one.
        scale = self._compute_expectation(np.sqrt(np.where(variances < np.inf, variances, 0.0)))
        mean = self._compute_expectation(means) + 0 * scale
        return mean, np.sqrt(self._compute_expectation(variances + (means - mean) ** 2))
