"""Plan each model and select its engine, without fitting it."""

from dataclasses import dataclass

from bayesspec.errors import NoAnswer
from bayesspec.inference.builtin_engines import Engine
from bayesspec.inference.conditioned_model import ConditionedModel
from bayesspec.posterior.analysis import ModelName
from bayesspec.report import ModelSummary
from bayesspec.report_builder import summarize_model
from bayesspec.session import Session


@dataclass(frozen=True)
class EngineSelection:
    """One model with its plan, and the engine for the variables that the plan does not marginalize."""

    summary: ModelSummary
    model: ConditionedModel
    engine: Engine | None
    """None if no engine supports the model, in which case `error` gives the reason."""
    error: NoAnswer | None = None


def select_model_engines(session: Session) -> list[EngineSelection]:
    """Plan each model of `session`, and select its engine."""
    return [_select_model_engine(session, model_name) for model_name in session.analysis.graphs]


def _select_model_engine(session: Session, model_name: ModelName) -> EngineSelection:
    """Plan the model `model_name` of `session` and select its engine. A failure is stored in the result."""
    analysis = session.analysis
    summary = summarize_model(session, model_name)
    try:
        model, engine = analysis.get_model_and_engine(model_name)
    except NoAnswer as error:
        return EngineSelection(summary, analysis.build_conditioned_model(analysis.graphs[model_name]), None, error)
    return EngineSelection(summary, model, engine)
