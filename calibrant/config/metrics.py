"""The task metrics, as far as settings and data must know them. A scorer is imported only when it is used."""

import re
from typing import Literal, NamedTuple

# Labels that are no array of numbers: a transcript, a list of tags, or a table with a line for each box.
RaggedLabels = Literal["text", "tags", "boxes"]
TRANSCRIPT_NAMES = ("transcription", "transcript", "text", "sentence", "normalized_text")


class MetricSpec(NamedTuple):
    scorer: str
    """A class in `calibrant.evaluate.metrics`, as `module.Class`."""
    labels: Literal["class", "token classes", "score"] | RaggedLabels | None = None
    """What it needs of each row."""
    columns: tuple[str, ...] = ()
    """Names for the column of labels, besides `label`."""
    aliases: tuple[str, ...] = ()
    k: int | None = None
    """Where the name ends in a number of the user's choice, the usual one."""
    pairs: Literal["joint", "separate", "by output"] | None = "joint"
    """Whether two texts are one input or two. None leaves it to the user."""
    running_text: bool = False
    """Whether a text file is read in windows of tokens, and not line by line."""
    ranks: bool = False
    """Whether the first of two texts is a query, whose rows belong together."""


_RANKING = MetricSpec("", "score", ("relevance", "score", "is_selected"), k=10, pairs="by output", ranks=True)
METRICS = {
    "accuracy": MetricSpec("classification.TopK", "class", aliases=("top1",)),
    "top": MetricSpec("classification.TopK", "class", aliases=("topk",), k=5),
    "f1": MetricSpec("classification.F1", "class"),
    "token_accuracy": MetricSpec("classification.TokenAccuracy", "token classes"),
    "entity_f1": MetricSpec("entities.EntityF1", "tags", aliases=("seqeval",)),
    "wer": MetricSpec("error_rates.WordErrorRate", "text", TRANSCRIPT_NAMES),
    "cer": MetricSpec("error_rates.CharacterErrorRate", "text", TRANSCRIPT_NAMES),
    "map": MetricSpec("mean_precision.MeanPrecision", "boxes", ("boxes",), aliases=("map50_95",)),
    "perplexity": MetricSpec("perplexity.Perplexity", running_text=True),
    "spearman": MetricSpec("similarity.Spearman", "score", columns=("score",), pairs="by output"),
    "recall": MetricSpec("similarity.Recall", aliases=("neighbour_recall", "neighbor_recall"), k=10, pairs="separate"),
    "mrr": _RANKING._replace(scorer="ranking.ReciprocalRank", aliases=("mrr",)),
    "ndcg": _RANKING._replace(scorer="ranking.Ndcg", aliases=("ndcg",)),
}
AUTO = METRICS["accuracy"]._replace(pairs=None)
NONE = MetricSpec("", pairs=None)
CUSTOM = MetricSpec("custom.CustomScorer", pairs=None)
METRIC_NAMES = ", ".join(f"{name}{spec.k} (any k)" if spec.k else name for name, spec in METRICS.items()) + ", none"


def find_metric(given: str) -> tuple[str, MetricSpec, int | None]:
    """The name as reports spell it, the metric, and the number in its name."""
    if ":" in given:
        return given, CUSTOM, None
    plain = given.lower().replace("-", "_")
    stem, number = re.findall(r"(?s)^(.*?)(?:[_@]?([1-9]\d{0,5}|k))?\Z", plain)[0]
    takes_k = stem in METRICS and METRICS[stem].k
    plain = stem + number if takes_k else plain
    for name, spec in {**METRICS, "auto": AUTO, "none": NONE}.items():
        if plain in spec.aliases or (plain == name and not spec.k):
            return f"{name}{spec.k or ''}", spec, spec.k
    if takes_k and number.isdecimal():
        return plain, METRICS[stem], int(number)
    raise ValueError(f"unknown metric {given!r}. Choose from {METRIC_NAMES}, or module:function")
