"""Word and character error rates, of a CTC model's best path or of the text that a model generates."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rapidfuzz.distance import Levenshtein

from calibrant.arrays import Array
from calibrant.data.batch import Batch
from calibrant.data.dataset import Dataset
from calibrant.data.generation.loop import TOKENS
from calibrant.errors import InputError
from calibrant.evaluate.evidence import Evidence
from calibrant.evaluate.metrics.classification import has_token_scores
from calibrant.evaluate.metrics.scorer import MetricChoice, MetricResult, OutputScorer, ratio_of_sums
from calibrant.evaluate.outputs import as_table

# Whisper's timestamps are no special tokens. An apostrophe parts no word.
_UNSPOKEN = re.compile(r"<\|[^|]*\|>|['\u2019\u02bc]")


class WordErrorRate(OutputScorer):
    """Edits over all rows, for each word of their transcripts. Rows are resampled whole."""

    higher_is_better = False
    reads_classes = True

    @staticmethod
    def can_read(output: Evidence) -> bool:
        return output.name == TOKENS or has_token_scores(output)

    @staticmethod
    def check(choice: MetricChoice, output: Evidence, dataset: Dataset) -> None:
        vocabulary = dataset.vocabulary
        if output.name == TOKENS:
            if not (vocabulary and vocabulary.tokenizer):
                raise InputError(f"The metric {choice.name} needs the model's tokenizer.json. Set reading.tokenizer.")
        elif not (vocabulary and vocabulary.symbols):
            raise InputError(
                f"The metric {choice.name} needs a model folder that generates, or a CTC model with its vocab.json "
                "(which has the blank as its pad token) beside it."
            )
        elif (output.shape[-1] or 0) <= max(vocabulary.symbols):
            raise InputError(
                f"vocab.json has {max(vocabulary.symbols) + 1} symbols, but the last axis of output {output.name!r} "
                f"has {output.shape[-1] or 'no fixed number of'} scores. Put the model's own vocab.json beside it."
            )

    @staticmethod
    def units(words: list[str]) -> Sequence[str]:
        return words

    def observe_row(self, share: Array, batch: Batch, row: int) -> Any:
        assert batch.vocabulary
        if self.layout.name == TOKENS:
            text = batch.vocabulary.decode(share.ravel().tolist())
        else:
            text = batch.vocabulary.spell(number for number, _ in groupby(as_table(share).argmax(1).tolist()))
        written, said = (self.units(normal_words(side)) for side in (text, batch.label(row)))
        return Levenshtein.distance(written, said), len(said)

    def result(self) -> MetricResult:
        base, other = self._tables()
        return self._from_resamples(ratio_of_sums, base, other, trials=base[:, 1].sum())

    def _whole(self, base: float) -> float:
        """The share that is right. 1% of an error rate near 0 would be less than one word."""
        return max(1 - base, base)


class CharacterErrorRate(WordErrorRate):
    @staticmethod
    def units(words: list[str]) -> Sequence[str]:
        return " ".join(words)


def normal_words(text: str) -> list[str]:
    """Without case or punctuation. Accents stay, and so do the vowel marks of Indic scripts."""
    plain = _UNSPOKEN.sub("", unicodedata.normalize("NFKC", text).casefold())
    return "".join(" " if unicodedata.category(letter)[0] in "PS" else letter for letter in plain).split()
