"""The builder that collects the joint posterior, one variable at a time."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from bayesspec.errors import NoAnswer
from bayesspec.model.distribution_compiler import DistributionClasses
from bayesspec.model.graph import LatentVariable
from bayesspec.model.tensors import ExpressionTensor

COMBINE_BATCHES_FIX = "Keep the batches, and read them together with a pattern such as data: batches/*.csv."


def make_cannot_save_error(variable: LatentVariable, reason: str, fix: str = COMBINE_BATCHES_FIX) -> NoAnswer:
    """Return the error that the posterior of `variable` cannot be saved for `reason`, with the advice `fix`."""
    return NoAnswer(f"the posterior of `{variable.name}` cannot be saved exactly: {reason}", variable.span, fix)


@dataclass
class SavedPriorBuilder:
    """Collects the declarations of a saved prior.

    A *helper* is a variable or a definition that the file introduces, and that the user's spec does not declare.
    """

    distribution_classes: DistributionClasses
    reserved_names: set[str]
    """The names that a helper may not have."""
    variables: list[LatentVariable] = field(default_factory=list)
    """The variables to declare, each with its posterior as its prior."""
    derived_variables: dict[str, ExpressionTensor] = field(default_factory=dict)
    """Former variables, as expressions of helpers. The helpers have no keys there, so the result can be indexed."""
    helper_names: list[str] = field(default_factory=list)
    marginalized_helpers: Collection[str] = ()
    """Helpers of an earlier file that only carry correlation, and are integrated out."""

    def allocate_helper_name(self, preferred_name: str) -> str:
        """Reserve and return `preferred_name` for a helper, with a numeric suffix if it is already in use."""
        name = preferred_name
        suffix = 1
        while name in self.reserved_names:
            suffix += 1
            name = f"{preferred_name}_{suffix}"
        self.reserved_names.add(name)
        self.helper_names.append(name)
        return name

    def create_helper_variable(self, variable: LatentVariable, suffix: str) -> LatentVariable:
        """Return a copy of `variable` under a new helper name with `suffix`, without adding it to `variables`."""
        return replace(variable, name=self.allocate_helper_name(f"{variable.name}_{suffix}"))
