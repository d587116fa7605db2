"""A tensor product of Gauss-Legendre panels, split until each has converged. It favors simplicity over speed."""

import numpy as np
from numpy.polynomial import legendre
from scipy import special

ORDER = 12
_NODES, _WEIGHTS = legendre.leggauss(ORDER)
_LAST_COEFFICIENTS = legendre.legvander(_NODES, ORDER - 1)[:, -2:].T
_INITIAL_EDGES = np.array([0.0, 2, 5, 12, 30, 60, 90, 100])
_MAX_DISCRETE_VALUE = 300
_MAX_NODES = 250_000


class UnresolvedError(Exception):
    """The reference integration is not accurate enough for this case."""


class Axis:
    """One scalar variable, as `x(u)` for u on panels. Atoms, or all integers in the support, are separate nodes."""

    def __init__(self, prior, breakpoints, unit):
        self.lower, self.upper = map(float, prior.support())
        self.unit = unit
        self.atoms = np.array(prior.atoms, dtype=float).reshape(-1, 2)
        self.edges = np.zeros(0)
        if prior.discrete:
            values = np.arange(self.lower, min(self.upper, _MAX_DISCRETE_VALUE) + 1)
            self.atoms = np.column_stack([values, np.exp(prior.log_density(values))])
            return
        # Floating-point resolution is coarser near a nonzero bound.
        first = -100 if self.lower in (0, -np.inf) else -30
        last = 100 if self.upper == np.inf else 30
        edges = np.concatenate([_INITIAL_EDGES, -_INITIAL_EDGES, [first + 2, last - 2]])
        edges = np.concatenate(
            [edges, self._to_unconstrained(np.array([*breakpoints, *prior.landmarks()], dtype=float))]
        )
        self.edges = np.unique(edges[(edges >= first) & (edges <= last)])

    def _to_unconstrained(self, x):
        if np.isfinite(self.lower) and np.isfinite(self.upper):
            return special.logit((x - self.lower) / (self.upper - self.lower))
        if np.isfinite(self.lower):
            return np.log((x - self.lower) / self.unit)
        return np.log((self.upper - x) / self.unit) if np.isfinite(self.upper) else np.arcsinh(x / self.unit)

    def _from_unconstrained(self, u):
        """The value, and the size of its derivative."""
        if np.isfinite(self.lower) and np.isfinite(self.upper):
            width = self.upper - self.lower
            return self.lower + width * special.expit(u), width * special.expit(u) * special.expit(-u)
        step = self.unit * np.exp(u)
        if np.isfinite(self.lower):
            return self.lower + step, step
        return (
            (self.upper - step, step) if np.isfinite(self.upper) else (self.unit * np.sinh(u), self.unit * np.cosh(u))
        )

    @property
    def panel_count(self):
        return max(len(self.edges) - 1, 0)

    def build_rule(self):
        """Values, weights, and whether each is an atom, whose weight is its prior mass."""
        half_widths = np.diff(self.edges)[:, None] / 2
        x, jacobian = self._from_unconstrained(self.edges[:-1, None] + half_widths * (1 + _NODES))
        is_atom = np.arange(x.size + len(self.atoms)) >= x.size
        return np.append(x, self.atoms[:, 0]), np.append(jacobian * half_widths * _WEIGHTS, self.atoms[:, 1]), is_atom

    def find_outermost_nodes(self):
        """Which nodes lie in the first or the last panel."""
        panel = np.arange(self.panel_count * ORDER + len(self.atoms)) // ORDER
        return ((panel == 0) | (panel == self.panel_count - 1)) & (self.panel_count > 0)

    def subdivide_panels(self, part_count):
        inner = self.edges[1:-1]
        self.edges = np.union1d(self.edges, np.linspace(inner[:-1], inner[1:], part_count, endpoint=False))

    def refine_panels(self, masses):
        """Split the panels where `masses`, shape (axis nodes, other nodes), is unresolved. Return whether any was."""
        if not self.panel_count:
            return False
        panel_masses = masses[: self.panel_count * ORDER].reshape(self.panel_count, ORDER, -1)
        mass = panel_masses.sum(axis=(1, 2))
        width = np.diff(self.edges)
        # The rule's error is about the square of the last Legendre coefficients, relative to the mass.
        roughness = np.abs(_LAST_COEFFICIENTS @ panel_masses).sum(axis=(1, 2))
        split = roughness**2 > 1e-12 * np.maximum(mass, 1e-12)
        # A peak at the edge of a narrow panel can extend into a wide neighbor without reaching its nodes.
        starts = panel_masses[:, 0].sum(axis=-1)
        ends = panel_masses[:, -1].sum(axis=-1)
        split[1:] |= (ends[:-1] > 1e-14) & (starts[1:] / width[1:] < 0.1 * ends[:-1] / width[:-1])
        split[:-1] |= (starts[1:] > 1e-14) & (ends[:-1] / width[:-1] < 0.1 * starts[1:] / width[1:])
        split &= width > 1e-11
        split[[0, -1]] = False
        self.edges = np.union1d(self.edges, (self.edges[:-1] + width / 2)[split])
        return bool(split.any())


class Grid:
    """`log_joint(values, is_atom)` is the log density at the nodes, without the prior masses of atoms.

    The panels resolve the posterior. With `is_fine` they are split further, for integrands that are sharper than it.
    """

    def __init__(self, axes, log_joint, is_fine):
        self.axes = axes
        for _ in range(60):
            self._compute_weights(log_joint)
            if not np.isfinite(self.log_total) or not self._refine_axes():
                break
        else:
            raise UnresolvedError("the panels do not converge")
        if is_fine:
            for axis in axes.values():
                axis.subdivide_panels(32 if len(axes) == 1 else 2)
            self._compute_weights(log_joint, 4 * _MAX_NODES)

    def _build_product_grid(self, arrays):
        return dict(zip(self.axes, (array.ravel() for array in np.meshgrid(*arrays, indexing="ij")), strict=True))

    def _compute_weights(self, log_joint, max_nodes=_MAX_NODES):
        rules = [axis.build_rule() for axis in self.axes.values()]
        self.shape = tuple(len(rule[0]) for rule in rules)
        if np.prod(self.shape) > max_nodes:
            raise UnresolvedError("too many nodes")
        self.values, weights, is_atom = (self._build_product_grid([rule[i] for rule in rules]) for i in range(3))
        log_masses = np.atleast_1d(log_joint(self.values, is_atom) + sum(map(np.log, weights.values())))
        log_masses = np.where(log_masses < np.inf, log_masses, -np.inf)
        self.log_total = special.logsumexp(log_masses)
        self.weights = np.exp(log_masses - self.log_total)
        self.outermost = np.zeros(len(log_masses), dtype=bool)
        for is_outermost in self._build_product_grid(
            [axis.find_outermost_nodes() for axis in self.axes.values()]
        ).values():
            self.outermost |= is_outermost

    def _refine_axes(self):
        masses = self.weights.copy()
        for x in self.values.values():
            squares = self.weights * (x - self.weights @ x) ** 2
            if squares[self.outermost].sum() < 1e-9 * squares.sum():
                masses += squares / squares.sum()
        masses = masses.reshape(self.shape)
        split = [
            axis.refine_panels(np.moveaxis(masses, i, 0).reshape(self.shape[i], -1))
            for i, axis in enumerate(self.axes.values())
        ]
        return any(split)
