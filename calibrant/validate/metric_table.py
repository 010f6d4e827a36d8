"""The metrics by name."""

import re
from collections.abc import Sequence

from calibrant.config.gate import MetricOptions
from calibrant.data.user_code import source_digest
from calibrant.validate import metrics
from calibrant.validate.custom_metric import CustomMetric
from calibrant.validate.layout import Layout
from calibrant.validate.metric_choice import MetricChoice

BUILT_IN: dict[str, type[metrics.BuiltIn]] = {
    "accuracy": metrics.Accuracy,
    "top": metrics.Accuracy,
    "f1": metrics.F1,
    "token_accuracy": metrics.TokenAccuracy,
    "perplexity": metrics.Perplexity,
    "spearman": metrics.Spearman,
    "recall": metrics.NeighbourRecall,
}


def start_metric(choice: MetricChoice | None, layouts: Sequence[Layout]) -> metrics.Metric | None:
    if choice is None:
        return None
    if ":" in choice.name:
        return CustomMetric(choice, layouts)
    return BUILT_IN[re.sub(r"^(top|recall)\d+", r"\1", choice.name)](choice, layouts)


def metric_source(options: MetricOptions) -> str:
    """A digest of a custom metric's code, so that an edit to it is not answered from the store."""
    return source_digest(options.name) if options.is_custom else ""
