"""Derive means and scatters (sums of squared deviations) from the sums, minima and maxima that SQL computes."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bayesspec.expressions import Aggregate, Term
from bayesspec.numerics.array_types import FloatArray
from bayesspec.numerics.segments import AggregateFunction


@dataclass(frozen=True)
class ShiftedMoments:
    """The weighted moments of `expression` about a shift, which limits cancellation if it is near the values."""

    expression: Term
    weight: Term
    where: Term

    @classmethod
    def from_aggregate(cls, aggregate: Aggregate) -> ShiftedMoments:
        """Return the moments that a mean or scatter `aggregate` needs, restricted to rows of positive weight."""
        return cls(aggregate.term, aggregate.weight, aggregate.where & (aggregate.weight > 0))

    def build_aggregates(self, shift: Term) -> list[Aggregate]:
        """Build five aggregates: total weight, first and second moment about `shift`, minimum and maximum."""
        deviation = self.expression - shift
        return [
            Aggregate("sum", self.weight, where=self.where),
            Aggregate("sum", self.weight * deviation, where=self.where),
            Aggregate("sum", self.weight * deviation * deviation, where=self.where),
            Aggregate("min", self.expression, where=self.where),
            Aggregate("max", self.expression, where=self.where),
        ]

    def compute_statistic(
        self,
        aggregate_function: AggregateFunction,
        shift: Term,
        shift_value: FloatArray | float,
        values: Mapping[Aggregate, FloatArray],
    ) -> tuple[FloatArray, float]:
        """Compute the mean or scatter (`aggregate_function`) of each group from `values` of `build_aggregates(shift)`.

        `shift_value` is the value of `shift`, a scalar or one per group. Returns the statistic, shape
        ``(group_count,)``, and the largest factor by which cancellation has amplified its rounding errors.
        """
        aggregate_values = (values[aggregate] for aggregate in self.build_aggregates(shift))
        total_weight, first_moment, second_moment, minimum, maximum = aggregate_values
        has_variation = minimum < maximum
        with np.errstate(all="ignore"):
            mean_deviation = first_moment / total_weight
            if aggregate_function == "mean":
                constant_value = np.where(total_weight > 0, minimum, 0.0)
                statistic = np.where(has_variation, shift_value + mean_deviation, constant_value)
                magnitude = np.maximum(np.abs(minimum), np.abs(maximum))
                amplification = np.abs(shift_value) / magnitude
            else:
                scatter = np.maximum(second_moment - first_moment * mean_deviation, 0.0)
                statistic = np.where(has_variation, scatter, 0.0)
                amplification = np.nan_to_num(second_moment / statistic, nan=np.inf)
        return statistic, float(np.max(amplification, where=has_variation, initial=0.0))
