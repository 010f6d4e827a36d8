"""How often the gate passes a good model, and one with planted damage. Prints the table of docs/gate.md.

    python benchmarks/gate_rates.py --data DATA --models FOLDER

DATA holds the suite's cases, and FOLDER a good CASE.onnx for each that is wanted. Each model runs once. Damage is
planted in its outputs, and rows are then drawn with replacement and judged by the gate's own checks of accuracy.
So a split is the whole population, and its loss is the true one. Nothing is timed.
"""

import argparse
import copy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from calibrant.config.gate import GateOptions
from calibrant.config.reading import ReadOptions
from calibrant.data.load import load_data
from calibrant.evaluate.accumulator import ErrorAccumulator
from calibrant.evaluate.metrics.scorer import Scorer
from calibrant.evaluate.reference import Reference, reference_outputs
from calibrant.gate.accuracy import Accuracy
from calibrant.gate.verdict import accuracy_checks
from calibrant.graph.signature import signature_of
from calibrant.modelio.load import load_model
from calibrant.runtime.protocol import open_model
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store

LOSS, ROWS, MANY_ROWS = 0.03, 128, 400
METRICS = {"distilgpt2": "perplexity", "minilm": "recall10"}
# A classifier's rows are repeated with fresh noise, so that a few lucky rows do not decide its loss.
NOISE_COPIES = 10
COLUMNS = ("Good", f"Good, {MANY_ROWS} rows", "Diffuse noise", "Ruined rows", "Ruined class")
COLUMNS += (f"1 wrong row in {MANY_ROWS}", f"1 row of zeros in {MANY_ROWS}")


@dataclass
class Measured:
    """What the gate keeps of each row."""

    errors: ErrorAccumulator
    scorer: Scorer

    def __len__(self) -> int:
        return len(self.scorer.observed[0])

    @property
    def loss(self) -> float:
        return self.scorer.result().loss


class Case:
    def __init__(self, store: Store, folder: Path, good: Path, split: str) -> None:
        self.options = GateOptions(metric=METRICS.get(folder.name, "auto"))
        source, metric = load_model(store, folder / "model.onnx"), self.options.metric
        reading = {"signature": signature_of(get_graph(store, source)), "model": str(folder / "model.onnx")}
        rows = load_data(
            store, str(next(folder.glob(f"{split}.*"))), **reading, options=ReadOptions(), metric=metric.name
        )
        reference = reference_outputs(store, source=source, rows=rows, outputs=self.options.outputs, metric=metric)
        self.stored, run = Reference.get(store, reference), open_model(good, "onnxruntime")
        self.answers = [(expected, run(expected.batch.feeds)[0]) for expected in self.stored.batches(store)]
        self.random = np.random.default_rng(0)

    def measure(self, damage=lambda output: output, copies: int = 1) -> Measured:
        choice, layouts = self.stored.metric, self.stored.layouts
        measured = Measured(ErrorAccumulator(layouts[0]), choice.scorer(choice, layouts))
        for expected, output in self.answers * copies:
            damaged = damage(output)
            measured.errors.add(expected.batch, expected.outputs[0], damaged, expected.part_numbers[0])
            measured.scorer.add(expected.batch, expected.outputs, [damaged])
        return measured

    def passes(self, drawn: list[tuple[Measured, int]]) -> bool:
        errors, scorer = copy.copy(drawn[0][0].errors), copy.copy(drawn[0][0].scorer)
        errors._sums = [measured.errors._sums[row] for measured, row in drawn]
        errors._rows = errors._keys = list(range(len(drawn)))
        scorer.observed = tuple([measured.scorer.observed[side][row] for measured, row in drawn] for side in (0, 1))
        # A row that is drawn twice would be its own nearest neighbour, so recall only sets the damage.
        metric = None if scorer.favours_base else scorer.result()
        accuracy = Accuracy.model_construct(deviations=errors.deviations(), centred_noise={}, metric=metric)
        return not any(check.is_failure for check in accuracy_checks(accuracy, self.options))

    def rate(self, draws: int, rows: int, usual: Measured, rare: Measured | None = None, count=lambda: 0) -> str:
        """The share of draws that pass, where `count()` rows of each are from `rare`."""
        passed = 0
        for _ in range(draws):
            sources = ([rare] * count() + [usual] * rows)[:rows]
            passed += self.passes([(each, self.random.integers(len(each))) for each in sources])
        return f"{passed / draws:.1%}"

    def tuned(self, damage_of, strength: float, copies: int = 1) -> Measured:
        """The weakest damage found that loses the wanted share."""
        weak, strong, found = 0, None, None
        for _ in range(12):
            measured = self.measure(damage_of(strength), copies)
            if (loss := measured.loss) >= LOSS:
                strong, found = strength, measured
                if loss < 1.1 * LOSS:
                    break
            else:
                weak = strength
            strength = (weak + strong) / 2 if strong else 2 * strength
        assert found, "the damage cannot lose that much"
        return found

    def noise(self, size: float):
        random = np.random.default_rng(1)
        return lambda output: output + np.float32(size) * random.standard_normal(output.shape, np.float32)

    def commonest_classes(self) -> np.ndarray:
        """One class, or as few as are the answer often enough to lose the wanted share."""
        counts = np.bincount(np.concatenate([output.argmax(-1).ravel() for _, output in self.answers]))
        order = np.argsort(-counts, kind="stable")
        chosen = order[: np.searchsorted(counts[order].cumsum(), 1.5 * LOSS * counts.sum()) + 1]
        return np.isin(np.arange(self.answers[0][1].shape[-1]), chosen)

    def cells(self, draws: int) -> list[str]:
        good, wrong, zeros = self.measure(), self.measure(lambda y: np.roll(y, 1, -1)), self.measure(np.zeros_like)
        cells = [self.rate(draws, rows, good) for rows in (ROWS, MANY_ROWS)]
        noisy = self.tuned(self.noise, 0.25, NOISE_COPIES if self.stored.metric.name == "accuracy" else 1)
        cells.append(f"{self.rate(draws, ROWS, noisy)} ({noisy.loss:.1%})")
        # Perplexity is a mean of logarithms.
        scale = np.log1p if self.stored.metric.name == "perplexity" else float
        # Embeddings that are all turned alike keep their neighbours, but one alone loses them.
        whole = 1 if good.scorer.favours_base else wrong.loss
        share = (scale(LOSS) - scale(good.loss)) / (scale(whole) - scale(good.loss))
        rate = self.rate(draws, ROWS, good, wrong, lambda: self.random.binomial(ROWS, share))
        cells.append(f"{rate} ({share:.1%} of rows)")
        if self.stored.layouts[0].kind == "values":
            cells.append("")
        else:
            classes = self.commonest_classes()
            lowered = self.tuned(lambda by: lambda output: output - np.float32(by) * classes, 1)
            cells.append(f"{self.rate(draws, ROWS, lowered)} ({lowered.loss:.1%})")
        return cells + [self.rate(draws, MANY_ROWS, good, ruined, lambda: 1) for ruined in (wrong, zeros)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--split", default="test")
    parser.add_argument("--draws", type=int, default=1000)
    given = parser.parse_args()
    print("| Model |", " | ".join(COLUMNS), "|\n|---|" + "---|" * len(COLUMNS))
    for good in sorted(given.models.glob("*.onnx")):
        with TemporaryDirectory() as home:
            cells = Case(Store(Path(home)), given.data / good.stem, good, given.split).cells(given.draws)
        print(f"| {good.stem} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
