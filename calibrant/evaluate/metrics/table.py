"""The metrics by name."""

import re
from collections.abc import Sequence

from calibrant.config.gate import MetricOptions
from calibrant.data.user_code import source_digest
from calibrant.evaluate.metrics import built_in as metrics
from calibrant.evaluate.metrics.custom import CustomMetric
from calibrant.evaluate.metrics.selection import MetricChoice
from calibrant.evaluate.outputs import OutputLayout

BUILT_IN: dict[str, type[metrics.BuiltIn]] = {
    "accuracy": metrics.TopK,
    "top": metrics.TopK,
    "f1": metrics.F1,
    "token_accuracy": metrics.TokenAccuracy,
    "perplexity": metrics.Perplexity,
    "spearman": metrics.Spearman,
    "recall": metrics.NeighbourRecall,
}


def start_metric(choice: MetricChoice | None, layouts: Sequence[OutputLayout]) -> metrics.Metric | None:
    if choice is None:
        return None
    if ":" in choice.name:
        return CustomMetric(choice, layouts)
    return BUILT_IN[re.sub(r"^(top|recall)\d+", r"\1", choice.name)](choice, layouts)


def metric_source(options: MetricOptions) -> str:
    """A digest of a custom metric's code, so that an edit to it is not answered from the store."""
    return source_digest(options.name) if options.is_custom else ""
