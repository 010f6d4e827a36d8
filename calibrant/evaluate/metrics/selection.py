"""Settles which task metric applies and which output it reads, and refuses one that cannot be computed."""

from collections.abc import Sequence

import numpy as np

from calibrant.arrays import Array
from calibrant.config.gate import MetricOptions
from calibrant.data.dataset import Dataset
from calibrant.errors import InputError
from calibrant.evaluate.kinds import Evidence
from calibrant.records import Record

TOKEN_METRICS = ("token_accuracy", "perplexity")


class MetricChoice(Record):
    name: str
    output: str
    higher_is_better: bool
    confidence: float
    token_ids: str | None
    """The input that holds the tokens."""
    threshold: float
    """Where a single score turns from class 0 to class 1: a half for a probability, 0 for a logit."""

    @property
    def reads_classes(self) -> bool:
        return _reads_classes(self.name)


def choose_metric(
    options: MetricOptions, outputs: Sequence[Evidence], labels: Sequence[Array], dataset: Dataset
) -> tuple[MetricChoice | None, tuple[str, ...]]:
    """The metric, if there is one, and notes for the verdict. `labels` has an array for each batch."""
    name = "accuracy" if options.name == "auto" else options.name
    if name == "none" or (options.name == "auto" and not labels):
        return None, ()
    fitting = [seen for seen in outputs if _fits(name, seen) and options.output in (None, seen.name)]
    if _reads_classes(name) and len(fitting) > 1:
        fitting = [seen for seen in fitting if seen.looks_like_scores] or fitting
    if options.name == "auto":
        fitting = [seen for seen in fitting if _classes(seen) > 1]
        if len(fitting) != 1 or not dataset.has_whole_labels or dataset.paired or not _are_classes(labels):
            return None, ("The labels were not used: name a metric with --metric to have it checked.",)
    if not fitting:
        shapes = ", ".join(f"{seen.name} {[size or '?' for size in seen.shape]}" for seen in outputs)
        raise InputError(f"The metric {name} cannot be computed from the model's outputs ({shapes}). Choose another.")
    if _reads_classes(name) and len(fitting) > 1:
        names = ", ".join(seen.name for seen in fitting)
        raise InputError(f"The metric {name} could read any of the outputs {names}. Set gate.metric.output to one.")
    # An embedding that the model pools itself is the one that its users read.
    output = min(fitting, key=lambda seen: (seen.name != "sentence_embedding", seen.name == "pooler_output"))
    _check_labels(name, output, labels)
    if name.startswith("top") and not options.is_custom and int(name[3:]) >= _classes(output):
        raise InputError(f"The metric {name} needs scores of more than {name[3:]} classes. Use accuracy.")
    if name == "perplexity" and dataset.token_ids is None:
        raise InputError("The metric perplexity needs an input of token ids, such as input_ids. Choose another.")
    if name == "spearman" and _classes(output) > 1 and not dataset.paired:
        raise InputError(
            f"Output {output.name!r} is not one score a row, so the metric spearman needs pairs to embed: "
            "give the data two text columns and a label."
        )
    higher = options.direction == "higher" if options.is_custom else name != "perplexity"
    threshold = 0.5 if output.low >= 0 and output.high <= 1 else 0.0
    return MetricChoice(
        name=name,
        output=output.name,
        higher_is_better=higher,
        confidence=options.confidence,
        token_ids=dataset.token_ids,
        threshold=threshold,
    ), ()


def _reads_classes(name: str) -> bool:
    return ":" not in name and (name in ("accuracy", "f1", *TOKEN_METRICS) or name.startswith("top"))


def _fits(name: str, seen: Evidence) -> bool:
    if ":" in name:
        return True
    if not _reads_classes(name):
        return seen.is_float
    if name in TOKEN_METRICS:
        return seen.is_float and len(seen.shape) >= 3
    sizes = [size for axis, size in enumerate(seen.shape) if axis != seen.row_axis and size != 1]
    return len(sizes) <= seen.is_float and None not in sizes


def _classes(seen: Evidence) -> int:
    return max((size or 1 for axis, size in enumerate(seen.shape) if axis != seen.row_axis), default=1)


def _are_classes(labels: Sequence[Array]) -> bool:
    return all(batch.size == len(batch) for batch in labels) and any((batch >= 0).any() for batch in labels)


def _check_labels(name: str, output: Evidence, labels: Sequence[Array]) -> None:
    if ":" in name or name == "perplexity" or name.startswith("recall"):
        return
    if not labels:
        raise InputError(f"The metric {name} needs labels, and the data has none. Name their column with --label.")
    values = np.concatenate([batch.ravel() for batch in labels])
    if not np.isfinite(values).all():
        raise InputError(f"The metric {name} needs a number as every row's label. Check the column in --label.")
    if name != "token_accuracy" and any(batch.size != len(batch) for batch in labels):
        raise InputError(f"The metric {name} needs one label a row, and the data has several. Try token_accuracy.")
    if name == "spearman":
        return
    if (values % 1).any() or values.max() < 0:
        raise InputError(f"The metric {name} needs labels that are class numbers, from 0. Check the column in --label.")
    classes = max(2, _classes(output))
    if name != "token_accuracy" and output.is_float and values.max() >= classes:
        raise InputError(
            f"The data has the label {values.max():g}, but output {output.name!r} has only {classes} classes, "
            "numbered from 0. Fix the labels, or turn the metric off with --metric none."
        )
