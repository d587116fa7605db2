"""The `Family` protocol: what a conjugate family declares, from which the core derives everything else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import numpy as np

from bayesspec.distributions import Distribution, Parameter
from bayesspec.expressions import Aggregate, Operand
from bayesspec.numerics.array_types import FloatArray

LINK_DESCRIPTIONS = {
    "identity": "the unknown itself",
    "scale": "a multiple of the unknown",
    "affine": "linear in the unknown",
}
IMPOSSIBLE_STATISTIC = "(impossible)"
"""Name of the statistic that sums `Family.impossible` over rows."""
Statistics = SimpleNamespace
"""A family's statistics as attributes, each broadcastable to ``(node_count, level_count)``."""


class Row:
    """One row of a likelihood factor. Attributes are arrays in `Family.predictive`, and expressions elsewhere.

    `y` is the observation, and each likelihood parameter is an attribute under any of its parameterizations. The
    family's slot equals ``offset + factor * theta ** power``. `observed` is 0 in a right-censored row, otherwise 1.
    """

    def __init__(self, get_value: Callable[[str], object]) -> None:
        """Create a row whose attributes are looked up by name with `get_value`."""
        self._get_value = get_value

    def __getattr__(self, name: str) -> Any:
        """Return the row's value for the likelihood parameter or built-in attribute `name`."""
        return self._get_value(name)


def compute_min_tail_probability(distribution: Distribution, count: FloatArray) -> FloatArray:
    """Return the smaller of ``P(X <= count)`` and ``P(X >= count)`` for an integer-valued `distribution`."""
    return np.minimum(distribution.cdf(count), distribution.sf(count - 1))


class Family(ABC):
    """A prior on a latent variable ``theta`` that a likelihood updates in closed form.

    Every method must broadcast over nodes and levels. `prior` and `posterior` arguments are annotated `Any` so that a
    subclass can narrow them to its own distribution class. See ``docs/plugins.md`` for an example.
    """

    name: ClassVar[str]
    prior: ClassVar[type[Distribution]]
    likelihood: ClassVar[type[Distribution]]
    slot: ClassVar[str]
    """Name of the likelihood parameter that contains the latent variable, in any parameterization."""
    link: ClassVar[Literal["identity", "scale", "affine"]] = "identity"
    """Allowed form of the slot: ``theta``, ``factor * theta`` or ``offset + factor * theta``."""
    power: ClassVar[float] = 1.0
    """Exponent of ``theta`` in the slot, under the "scale" link."""
    closed: ClassVar[bool] = True
    """Whether the posterior has the prior's class. If not, the family accepts only one row per level."""
    censoring: ClassVar[bool] = False
    """Whether the statistics account for right censoring through `row.observed`."""
    complement: ClassVar[bool] = False
    """Whether the slot may also be ``1 - theta``, in which case `row.offset` is 1."""
    ancillary: ClassVar[tuple[str, ...]] = ()
    """Statistics that only the evidence needs, which a `summary` may omit. They are 0 when not needed."""
    procedure: ClassVar[str | None] = None
    """Name of the textbook interval that `confidence` computes."""

    def __init__(self) -> None:
        """Raise `TypeError` if the class attribute `prior`, `likelihood` or `link` is invalid."""
        class_name = type(self).__name__
        for attribute in ("prior", "likelihood"):
            distribution_class = getattr(self, attribute, None)
            if not (isinstance(distribution_class, type) and issubclass(distribution_class, Distribution)):
                raise TypeError(f"the `{attribute}` of {class_name} must be a subclass of `Distribution`")
        if self.link not in LINK_DESCRIPTIONS:
            raise TypeError(f"the `link` of {class_name} must be one of {', '.join(LINK_DESCRIPTIONS)}")

    @property
    def parameter(self) -> Parameter:
        """The likelihood parameter that `slot` names, directly or as an alternative parameterization."""
        for parameter in self.likelihood.parameters:
            if self.slot in (parameter.name, *(spelling.name for spelling in parameter.spellings)):
                return parameter
        raise TypeError(f"`{self.likelihood.__name__}` has no parameter `{self.slot}`")

    def format_likelihood(self) -> str:
        """Format the likelihood with its link, such as ``Poisson(rate=c*t)``: variable t, factor c and offset a."""
        variable_text = "t" if self.power == 1 else f"t^{self.power:g}"
        link_prefix = {"identity": "", "scale": "c*", "affine": "a + c*"}[self.link]
        return f"{self.likelihood.__name__}({self.slot}={link_prefix}{variable_text})"

    @abstractmethod
    def statistics(self, row: Row) -> Mapping[str, Aggregate | Sequence[Aggregate]]:
        """Declare the sufficient statistics by name, as aggregates of the expressions in `row`.

        A list of aggregates becomes the last axis of one array.
        """

    @abstractmethod
    def update(self, prior: Any, s: Statistics) -> Distribution:
        """Return the posterior from `prior` and the statistics `s`. With no rows it must equal `prior`."""

    @abstractmethod
    def log_likelihood(self, theta: FloatArray, s: Statistics) -> FloatArray:
        """Return the log likelihood at `theta` of the rows with statistics `s`, minus the sum of `constant`."""

    def constant(self, row: Row) -> Operand:
        """Return the part of the log density of `row` that `log_likelihood` omits. Only the evidence needs it."""
        return 0.0

    def impossible(self, row: Row) -> Operand:
        """Return an expression that is positive if `row` has zero likelihood for every ``theta``, and otherwise 0.

        An example is a nonzero Poisson count with zero exposure.
        """
        return 0.0

    def objection(self, row: Row, prior: Mapping[str, object]) -> str | None:
        """Return the reason that a likelihood which matches the declaration is not conjugate, or None if it is.

        `row` holds the likelihood's expressions, and `prior` maps the prior's parameter names to expressions.
        """
        return None

    def predictive(self, posterior: Any, row: Row) -> Distribution | None:
        """Return the distribution of a new observation given `posterior` and the parameter arrays in `row`.

        None means that there is no closed form, and quadrature is used.
        """
        return None

    def log_evidence(self, prior: Any, s: Statistics) -> FloatArray | None:
        """Return the log evidence of the statistics `s` under a proper `prior`, minus the sum of `constant`.

        None selects the generic likelihood * prior / posterior. Override this if a faster or stabler form exists.
        """
        return None

    def flat(self) -> Distribution | None:
        """Return the member of the prior's class with constant density, or None. It makes flat priors conjugate."""
        return None

    def estimate(self, s: Statistics) -> FloatArray | None:
        """Return the maximum-likelihood estimate of ``theta`` from the statistics `s`, or None if unavailable."""
        flat_prior = self.flat()
        return None if flat_prior is None else self.update(flat_prior, s).mode()

    def confidence(self, s: Statistics) -> tuple[Distribution, Distribution] | None:
        """Return two distributions whose quantiles are the lower and upper exact confidence limits, or None.

        They are computed from the statistics `s` alone.
        """
        return None

    def surprise(self, prior: Any, s: Statistics) -> FloatArray | None:
        """Return the prior predictive tail probability of the statistics `s` under `prior`, or None.

        It detects prior-data conflict in a family that has no `confidence`.
        """
        return None
