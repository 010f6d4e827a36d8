"""F1 of whole entities, as CoNLL counts them: the type and both ends must be right."""

from collections.abc import Sequence
from typing import Any

from calibrant.arrays import Array
from calibrant.data.batch import IGNORED_LABEL, Batch
from calibrant.data.dataset import Dataset
from calibrant.data.formats.conll import split_tag
from calibrant.errors import InputError
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.classification import has_token_scores
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult, OutputScorer
from calibrant.evaluate.outputs import as_table


class EntityF1(OutputScorer):
    """Labels have a tag for each token. A word's tag is on its first token, and the others are ignored."""

    reads_classes = True
    can_read = staticmethod(has_token_scores)

    @staticmethod
    def check(choice: MetricChoice, output: Evidence, dataset: Dataset) -> None:
        names = dataset.vocabulary.symbols if dataset.vocabulary else {}
        if set(names) != set(range(output.shape[-1] or 1)):
            raise InputError(
                f"The metric {choice.name} needs a tag for each of the {output.shape[-1]} classes of output "
                f"{output.name!r}, and {len(names)} are named. Give id2label in config.json, or reading.classes."
            )

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        assert batch.vocabulary
        names, best = batch.vocabulary.symbols, as_table(share).argmax(1).tolist()
        tagged = {at: tag for at, tag in enumerate(batch.label(row)) if tag != str(IGNORED_LABEL)}
        if max(tagged, default=0) >= len(best):
            raise InputError(
                f"Row {batch.rows[row]} has more tags than output {self.layout.name!r} has positions ({len(best)}). "
                f"Give words with their tags, or a tag for each token; {IGNORED_LABEL} leaves one out."
            )
        found = entities([names[best[at]] for at in tagged])
        wanted = entities([names.get(int(tag), tag) if tag.isdecimal() else tag for tag in tagged.values()])
        return len(found & wanted), len(found) + len(wanted), len(wanted)

    def result(self) -> MetricResult:
        base, other = self._tables()
        return self._from_resamples(_f1, base, other, trials=base[:, 2].sum())


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Type, first word and last word. As in conlleval, I- may begin one, so IOB1, IOB2 and BIOES read alike."""
    found: list[tuple[str, int, int]] = []
    open_type = ""
    for at, (prefix, kind) in enumerate(map(split_tag, tags)):
        if kind and kind == open_type and prefix in "IEL":
            found[-1] = (kind, found[-1][1], at)
        elif kind:
            found.append((kind, at, at))
        open_type = kind if prefix in "BI" else ""
    return set(found)


def _f1(table: Array) -> float:
    return float(2 * table[:, 0].sum() / max(table[:, 1].sum(), 1))
