"""The built-in engines, which integrate over the variables that are not marginalized analytically.

The quadrature and sampling packages are imported on first use, so that an exact run does not load them.
"""

from bayesspec.hooks import hookimpl
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.inference.engine import Engine, Fit, Settings
from bayesspec.inference.exact import EXACT_ENGINE

__all__ = ["QUADRATURE_ENGINE", "Engine", "Fit", "Settings"]


def _get_quadrature_unsupported_reason(model: ConditionedModel) -> str | None:
    """Return why quadrature cannot fit `model`, or None if it can."""
    from bayesspec.inference.quadrature.engine import get_unsupported_reason

    return get_unsupported_reason(model)


def _fit_by_quadrature(model: ConditionedModel, settings: Settings) -> Fit:
    """Fit `model` by quadrature, with the run's `settings`."""
    from bayesspec.inference.quadrature.engine import QuadratureFit

    return QuadratureFit(model, settings)


def _get_sampling_unsupported_reason(model: ConditionedModel) -> str | None:
    """Return why sampling cannot fit `model`, or None if it can."""
    from bayesspec.inference.sampling.engine import get_unsupported_reason

    return get_unsupported_reason(model)


def _fit_by_sampling(model: ConditionedModel, settings: Settings) -> Fit:
    """Fit `model` by Monte Carlo, with the seed and effective sample size in `settings`."""
    from bayesspec.inference.sampling.engine import SampledFit

    return SampledFit(model, settings)


QUADRATURE_ENGINE = Engine("quadrature", _get_quadrature_unsupported_reason, _fit_by_quadrature)
SAMPLING_ENGINE = Engine("sampling", _get_sampling_unsupported_reason, _fit_by_sampling)


@hookimpl
def bayesspec_engines() -> list[Engine]:
    """Return the built-in engines, in order of preference."""
    return [EXACT_ENGINE, QUADRATURE_ENGINE, SAMPLING_ENGINE]
