"""The Metropolis step that the propriety test and the samplers share."""

import numpy as np

from bayesspec.inference.target_density import LogDensityFunction
from bayesspec.numerics.array_types import FloatArray


def apply_metropolis_step(
    log_density: LogDensityFunction,
    points: FloatArray,
    log_densities: FloatArray,
    steps: FloatArray,
    rng: np.random.Generator,
) -> None:
    """Accept or reject each of the symmetric `steps` under `log_density`, using `rng`.

    Updates `points`, shape ``(point_count, dimension)``, and their `log_densities` in place.
    """
    proposed_points = points + steps
    proposed_log_densities = log_density(proposed_points)
    is_accepted = proposed_log_densities - log_densities > -rng.standard_exponential(len(points))
    points[is_accepted] = proposed_points[is_accepted]
    log_densities[is_accepted] = proposed_log_densities[is_accepted]
