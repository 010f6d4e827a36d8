"""Settles which task metric applies and which output it reads, and refuses one that cannot be computed."""

from collections.abc import Sequence

import numpy as np

from calibrant.arrays import Array
from calibrant.config.gate import MetricOptions
from calibrant.config.metrics import AUTO, NONE, MetricSpec, find_metric
from calibrant.data.dataset import Dataset
from calibrant.data.generation.loop import TOKENS
from calibrant.errors import InputError
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.scorer import MetricChoice, scorer_of


def choose_metric(
    options: MetricOptions, outputs: Sequence[Evidence], labels: Sequence[Array], dataset: Dataset
) -> tuple[MetricChoice | None, tuple[str, ...]]:
    """The metric, if there is one, and notes for the verdict. `labels` has an array for each batch."""
    if dataset.has_tags and find_metric(options.name)[1] is AUTO:
        options = options.model_copy(update={"name": "entity_f1"})
    spec = find_metric(options.name)[1]
    if spec is NONE or (spec is AUTO and not labels):
        return None, ()
    name = "accuracy" if spec is AUTO else options.name
    scorer = scorer_of(name)
    fitting = [seen for seen in outputs if scorer.can_read(seen) and options.output in (None, seen.name)]
    if spec.labels == "text":
        fitting = [seen for seen in fitting if seen.name == TOKENS] or fitting
    if scorer.reads_classes and len(fitting) > 1:
        fitting = [seen for seen in fitting if seen.looks_like_scores] or fitting
    if spec is AUTO:
        fitting = [seen for seen in fitting if seen.width > 1 and not any(each.head for each in outputs)]
        if len(fitting) != 1 or not dataset.has_whole_labels or dataset.paired or not _are_classes(labels):
            return None, ("The labels were not used: name a metric with --metric to have it checked.",)
    if not fitting:
        shapes = ", ".join(f"{seen.name} {[size or '?' for size in seen.shape]}" for seen in outputs)
        raise InputError(f"The metric {name} cannot be computed from the model's outputs ({shapes}). Choose another.")
    if scorer.reads_classes and len(fitting) > 1:
        names = ", ".join(seen.name for seen in fitting)
        raise InputError(f"The metric {name} could read any of the outputs {names}. Set gate.metric.output to one.")
    # An embedding that the model pools itself is the one that its users read.
    output = min(fitting, key=lambda seen: (seen.name != "sentence_embedding", seen.name == "pooler_output"))
    _check_labels(name, spec, output, labels)
    choice = MetricChoice(
        name=name,
        output=output.name,
        higher_is_better=options.direction == "higher" if options.is_custom else scorer.higher_is_better,
        confidence=options.confidence,
        token_ids=dataset.token_ids,
        threshold=0.5 if output.low >= 0 and output.high <= 1 else 0.0,
    )
    scorer.check(choice, output, dataset)
    return choice, ()


def _are_classes(labels: Sequence[Array]) -> bool:
    return all(batch.size == len(batch) for batch in labels) and any((batch >= 0).any() for batch in labels)


def _check_labels(name: str, spec: MetricSpec, output: Evidence, labels: Sequence[Array]) -> None:
    if spec.labels == "boxes" and not labels:
        raise InputError(f"The metric {name} needs boxes: a COCO JSON file or YOLO's text files with the images.")
    if spec.labels and not labels:
        raise InputError(f"The metric {name} needs labels, and the data has none. Name their column with --label.")
    if spec.labels in ("class", "score") and any(batch.size != len(batch) for batch in labels):
        raise InputError(f"The metric {name} needs one label a row, and the data has several. Try token_accuracy.")
    if spec.labels not in ("class", "token classes"):
        return
    values = np.concatenate([batch.ravel() for batch in labels])
    if (values % 1).any() or values.max() < 0:
        raise InputError(f"The metric {name} needs labels that are class numbers, from 0. Check the column in --label.")
    classes = max(2, output.width)
    if spec.labels == "class" and output.is_float and values.max() >= classes:
        raise InputError(
            f"The data has the label {values.max():g}, but output {output.name!r} has only {classes} classes, "
            "numbered from 0. Fix the labels, or turn the metric off with --metric none."
        )
