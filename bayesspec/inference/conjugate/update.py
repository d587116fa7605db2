"""Posterior and evidence under a conjugate prior, or under a mixed, truncated, flat or point-mass form of one.

Throughout, the family's ``theta`` is the latent variable raised to `exponent`.
"""

from collections.abc import Sequence

import numpy as np

from bayesspec import distributions as d
from bayesspec.distributions.generalized_gamma import make_gamma_power, match_gamma_power
from bayesspec.inference.conjugate.base import IMPOSSIBLE_STATISTIC, Family, Statistics
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.special import log_sum_exp

type UpdateSteps = Sequence[tuple[Family, Statistics]]
"""Families that share a prior class, each with the statistics of its rows. They are applied in order."""


def to_conjugate_prior(prior: d.Distribution, family: Family, exponent: float) -> d.Distribution | None:
    """Convert `prior` on a variable to the prior class of `family`, as a prior on the variable ** `exponent`.

    Return None if that is impossible. Mixtures and truncations are not unwrapped.
    """
    if family.prior is d.Gamma:
        return _to_gamma_prior(prior, exponent)
    if exponent != 1:
        return None
    if isinstance(prior, d.Flat):
        return family.flat()
    if isinstance(prior, d.LogFlat) and family.prior is d.Pareto:
        return d.Pareto(0.0, 0.0)
    return prior if type(prior) is family.prior else None


def _to_gamma_prior(prior: d.Distribution, exponent: float) -> d.Distribution | None:
    """Return the possibly improper gamma distribution of X ** `exponent` where X has `prior`, or None."""
    if isinstance(prior, d.LogFlat):
        return d.Gamma(0.0, 0.0)
    if isinstance(prior, d.Flat):
        return d.Gamma(1 / exponent, 0.0)
    if isinstance(prior, d.Exponential):
        prior = d.Gamma(1.0, prior.values["rate"])
    gamma_power = match_gamma_power(prior)
    if not gamma_power:
        return None
    gamma, power = gamma_power
    return gamma if power * exponent == 1 else None


def is_conjugate_prior(prior: d.Distribution, family: Family, exponent: float) -> bool:
    """Return whether `family` can update `prior` in closed form, when its ``theta`` is the variable ** `exponent`.

    Point masses, and mixtures and truncations of conjugate priors, count as conjugate.
    """
    if isinstance(prior, d.Mixture):
        return all(is_conjugate_prior(component, family, exponent) for component in prior.components)
    if isinstance(prior, d.Truncated):
        return is_conjugate_prior(prior.base, family, exponent)
    if isinstance(prior, d.Uniform | d.Flat):
        return _is_conjugate_flat_prior(prior.values["lower"], prior.values["upper"], family, exponent)
    return isinstance(prior, d.Point) or to_conjugate_prior(prior, family, exponent) is not None


def _is_conjugate_flat_prior(lower: FloatArray, upper: FloatArray, family: Family, exponent: float) -> bool:
    """Return whether a constant density from `lower` to `upper` is conjugate to `family` under `exponent`."""
    if to_conjugate_prior(d.Flat(), family, exponent) is None:
        return False
    if exponent != 1:
        # A negative value has no real root, and a bounded flat prior on a power of a rate need not yield a gamma.
        return bool(np.all((lower == 0) & (upper == np.inf)))
    # The domain of the family's prior must cover every value that both the bounds and the likelihood allow.
    prior_domain = family.prior.domain
    slot_domain = family.parameter.domain
    covers_lower = np.fmax(lower, slot_domain.lower) >= prior_domain.lower
    covers_upper = np.fmin(upper, slot_domain.upper) <= prior_domain.upper
    return bool(np.all(covers_lower & covers_upper))


def compute_conjugate_update(
    prior: d.Distribution, steps: UpdateSteps, exponent: float = 1.0
) -> tuple[d.Distribution, FloatArray]:
    """Update a prior with the statistics of one or more families.

    Parameters
    ----------
    prior
        A distribution for which `is_conjugate_prior` holds, broadcastable to ``(node_count, level_count)``.
    steps
        Each family with its statistics.
    exponent
        Power of the variable that equals the families' ``theta``.

    Returns
    -------
    The posterior, and log(likelihood * prior / posterior) without `Family.constant`. That is the log evidence where
    both distributions are proper, and ``-inf`` for a level with an impossible row.
    """
    with np.errstate(all="ignore"):
        posterior, log_evidence = _dispatch_update(prior, steps, exponent, np.nan)
    impossible_count = sum(getattr(statistics, IMPOSSIBLE_STATISTIC, 0) for _, statistics in steps)
    if np.any(impossible_count):
        log_evidence = np.where(impossible_count > 0, -np.inf, log_evidence)
    return posterior, log_evidence


def _sum_log_likelihoods(value: FloatArray, steps: UpdateSteps, exponent: float) -> FloatArray:
    """Sum the log likelihoods of all `steps` at ``theta`` = `value` ** `exponent`."""
    log_likelihoods = (family.log_likelihood(value**exponent, statistics) for family, statistics in steps)
    return sum(log_likelihoods)  # type: ignore[return-value]


def _dispatch_update(
    prior: d.Distribution, steps: UpdateSteps, exponent: float, fallback_point: FloatArray | float
) -> tuple[d.Distribution, FloatArray]:
    """Return the posterior and log evidence for `steps` and `exponent`, by the rule for the class of `prior`.

    `fallback_point` lies inside any enclosing truncation; densities are evaluated there if the posterior is improper.
    """
    if isinstance(prior, d.Point):
        return prior, _sum_log_likelihoods(prior.values["value"], steps, exponent)
    if isinstance(prior, d.Mixture):
        return _update_mixture_prior(prior, steps, exponent, fallback_point)
    if isinstance(prior, d.Truncated):
        log_mass = _compute_interval_log_mass(prior.base, prior.lower, prior.upper)
        return _update_truncated_prior(prior.base, prior.lower, prior.upper, steps, exponent, log_mass)
    if isinstance(prior, d.Uniform | d.Flat) and any(np.isfinite(bound).any() for bound in prior.values.values()):
        lower, upper = prior.values.values()
        log_width = np.log(upper - lower) if isinstance(prior, d.Uniform) else 0.0
        return _update_truncated_prior(d.Flat(), lower, upper, steps, exponent, log_width)
    return _update_simple_prior(prior, steps, exponent, fallback_point)


def _update_mixture_prior(
    prior: d.Mixture, steps: UpdateSteps, exponent: float, fallback_point: FloatArray | float
) -> tuple[d.Distribution, FloatArray]:
    """Update each component of `prior` and reweight it by its evidence. Return the mixture and its log evidence.

    `steps`, `exponent` and `fallback_point` are passed to `_dispatch_update`.
    """
    posteriors = []
    weighted_log_evidences = []
    for component, weight in zip(prior.components, prior.weights, strict=True):
        posterior, component_log_evidence = _dispatch_update(component, steps, exponent, fallback_point)
        posteriors.append(posterior)
        weighted_log_evidences.append(np.log(weight) + component_log_evidence)
    log_joint = np.array(np.broadcast_arrays(*weighted_log_evidences))
    log_evidence = log_sum_exp(log_joint)
    posterior_weights = np.exp(log_joint - log_evidence)
    return d.Mixture(posteriors, list(posterior_weights)), log_evidence


def _compute_interval_log_mass(distribution: d.Distribution, lower: FloatArray, upper: FloatArray) -> FloatArray:
    """Return the log probability under `distribution` of the closed interval from `lower` to `upper`."""
    if distribution.has_atoms:
        lower = np.nextafter(lower, -np.inf)
        upper = np.nextafter(upper, np.inf)
    return distribution.log_probability_between(lower, upper)


def _update_truncated_prior(
    base: d.Distribution,
    lower: FloatArray,
    upper: FloatArray,
    steps: UpdateSteps,
    exponent: float,
    log_prior_mass: FloatArray | float,
) -> tuple[d.Distribution, FloatArray]:
    """Return the posterior and log evidence for `steps` and `exponent` under `base` truncated to [`lower`, `upper`].

    `log_prior_mass` is the log mass of `base` in that interval. If it is +inf or NaN, the prior stays unnormalized.
    """
    first_family, _ = steps[0]
    domain = first_family.prior.domain
    clipped_lower = np.maximum(lower, domain.lower)
    clipped_upper = np.minimum(upper, domain.upper)
    is_bounded = np.isfinite(clipped_upper - clipped_lower)
    point_near_bound = np.where(np.isfinite(clipped_lower), clipped_lower + 1, clipped_upper - 1)
    interior_point = np.where(is_bounded, (clipped_lower + clipped_upper) / 2, point_near_bound)

    posterior, log_evidence = _dispatch_update(base, steps, exponent, interior_point)
    is_normalizable = np.isfinite(log_prior_mass) | (log_prior_mass < 0)
    log_evidence = log_evidence - np.where(is_normalizable, log_prior_mass, 0.0)
    if np.all((lower <= domain.lower) & (upper >= domain.upper)):
        return posterior, log_evidence
    return d.Truncated(posterior, lower, upper), log_evidence + _compute_interval_log_mass(posterior, lower, upper)


def _find_interior_point(posterior: d.Distribution, fallback_point: FloatArray | float) -> FloatArray:
    """Return a point of high density under `posterior`, or `fallback_point` for its improper elements."""
    if posterior.rank:
        return posterior.mean()
    location = posterior.mode() if posterior.discrete else posterior.rough()[0]
    return np.where(posterior.proper, location, fallback_point)


def _update_simple_prior(
    prior: d.Distribution, steps: UpdateSteps, exponent: float, fallback_point: FloatArray | float
) -> tuple[d.Distribution, FloatArray]:
    """Apply `steps` in order to a `prior` that `to_conjugate_prior` accepts under `exponent`.

    Return the posterior and the log evidence. If the prior is improper or a family has no evidence formula, that is
    likelihood * prior / posterior at one point, which is `fallback_point` where the posterior is improper.
    """
    first_family, _ = steps[0]
    theta_distribution = to_conjugate_prior(prior, first_family, exponent)
    assert theta_distribution is not None
    has_evidence_formula = bool(np.all(theta_distribution.proper | ~np.asarray(prior.valid)))
    log_evidence: FloatArray = np.zeros(())
    for family, statistics in steps:
        step_log_evidence = family.log_evidence(theta_distribution, statistics) if has_evidence_formula else None
        if step_log_evidence is None:
            has_evidence_formula = False
        else:
            log_evidence = log_evidence + step_log_evidence
        theta_distribution = family.update(theta_distribution, statistics)
    posterior = make_gamma_power(theta_distribution, 1 / exponent) if exponent != 1 else theta_distribution
    if has_evidence_formula:
        return posterior, log_evidence
    point = _find_interior_point(posterior, fallback_point)
    log_likelihood = _sum_log_likelihoods(point, steps, exponent)
    return posterior, log_likelihood + (prior.log_density(point) - posterior.log_density(point))
