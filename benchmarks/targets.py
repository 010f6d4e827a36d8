"""Each target that Calibrant has set itself, beside the measured figure."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan, nan

from bench import AUTO, CONTROL, PEERS, STATIC
from results import Results

PEER_SPEED_RATIOS = {"minilm": 1.0, "distilbert": 1.1, "vit": 1.1, "resnet50": 1.0}
SEARCH_CASES = ("mobilenetv3", "vit")
OPENVINO_CASES = ("distilbert", "resnet50")
OPENVINO_OURS, OPENVINO_NNCF = "openvino-calibrant", "openvino-nncf"
ONCE, TENFOLD = "samples-x1", "samples-x10"


@dataclass(frozen=True)
class Target:
    case: str
    what: str
    figure: float
    """NaN if something that it needs was not measured."""
    at_least: float | None = None
    at_most: float | None = None
    is_upper_bound: bool = False

    def cells(self) -> list[str]:
        goal = f"{self.at_least:g} or more" if self.at_most is None else f"{self.at_most:g} or less"
        if isnan(self.figure):
            return [self.case, self.what, goal, "", "not measured"]
        met = self.figure >= self.at_least if self.at_most is None else self.figure <= self.at_most
        verdict = "met" if met else "undecided" if self.is_upper_bound else "**missed**"
        return [self.case, self.what, goal, f"{'less than ' * self.is_upper_bound}{self.figure:.3g}", verdict]


@dataclass(frozen=True)
class Figures:
    results: Results
    case: str

    def of(self, name: str, key: str) -> float:
        return self.results.get(self.case, name).get(key, nan)

    def ratio(self, name: str, other: str, key: str) -> float:
        return self.of(name, key) / self.of(other, key)

    def best_peer(self, key: str) -> tuple[float, str]:
        measured = [(self.of(peer, key), peer) for peer in PEERS if not isnan(self.of(peer, key))]
        return max(measured, default=(nan, "none"))


def all_targets(results: Results) -> Iterator[Target]:
    for case, speed_ratio in PEER_SPEED_RATIOS.items():
        yield from _against_peers(Figures(results, case), speed_ratio)
    yield from _mobilenet(Figures(results, "mobilenetv3"))
    yield from _decoder(Figures(results, "distilgpt2"))
    for case in PEER_SPEED_RATIOS:
        yield from _costs(Figures(results, case))
    for case in SEARCH_CASES:
        ratio = Figures(results, case).ratio(AUTO, CONTROL, "seconds")
        capped = "capped" in results.get(case, CONTROL)
        yield Target(case, "Time with `auto` / NNCF's accuracy control", ratio, at_most=0.5, is_upper_bound=capped)
    for case in OPENVINO_CASES:
        yield from _in_openvino(Figures(results, case))
    yield from _overheads(results)


def _against_peers(figures: Figures, speed_ratio: float) -> Iterator[Target]:
    case, (sqnr, closest), (speedup, fastest) = figures.case, *map(figures.best_peer, ("sqnr_db", "speedup"))
    yield Target(case, f"SQNR over the best peer's ({closest}), dB", figures.of(AUTO, "sqnr_db") - sqnr, at_least=6)
    yield Target(case, f"Speed / the fastest peer's ({fastest})", figures.of(AUTO, "speedup") / speedup, speed_ratio)
    yield Target(case, "Size", figures.of(AUTO, "size"), at_most=0.3)


def _mobilenet(figures: Figures) -> Iterator[Target]:
    case, static = figures.case, figures.results.get(figures.case, STATIC)
    yield Target(case, "SQNR, dB", figures.of(AUTO, "sqnr_db"), at_least=24)
    yield Target(case, "Speed-up", figures.of(AUTO, "speedup"), at_least=1)
    yield Target(case, "Size", figures.of(AUTO, "size"), at_most=0.33)
    share = 0 if static.get("verdict") == "failed" else figures.of(STATIC, "integer_multiply_share")
    yield Target(case, "Integer multiplications in a `static` model that passes", share, at_least=0.8)


def _decoder(figures: Figures) -> Iterator[Target]:
    rise = figures.of(AUTO, "score") / figures.of(AUTO, "fp32_score") - 1
    yield Target(figures.case, "Rise in perplexity, %", 100 * rise, at_most=1.5)
    yield Target(figures.case, "Speed-up", figures.of(AUTO, "speedup"), at_least=1.3)
    yield Target(figures.case, "Size", figures.of(AUTO, "size"), at_most=0.33)


def _costs(figures: Figures) -> Iterator[Target]:
    case, steps = figures.case, figures.of(STATIC, "steps_seconds")
    yield Target(
        case, "Steps to `emit` with `static` / NNCF's time", steps / figures.of("nncf", "seconds"), at_most=0.5
    )
    for name, precision in ((STATIC, "static"), (AUTO, "auto")):
        yield Target(
            case, f"Peak memory with `{precision}` / NNCF's", figures.ratio(name, "nncf", "peak_gb"), at_most=0.5
        )
    yield Target(
        case, "Growth of peak memory with 10 x the samples", figures.ratio(TENFOLD, ONCE, "peak_gb"), at_most=1.1
    )
    yield Target(case, "Growth of time with 10 x the samples", figures.ratio(TENFOLD, ONCE, "seconds"), at_most=10)


def _in_openvino(figures: Figures) -> Iterator[Target]:
    gain = figures.of(OPENVINO_OURS, "sqnr_db") - figures.of(OPENVINO_NNCF, "sqnr_db")
    yield Target(figures.case, "In OpenVINO: SQNR over NNCF's, dB", gain, at_least=0)
    yield Target(figures.case, "In OpenVINO: speed / NNCF's", figures.ratio(OPENVINO_OURS, OPENVINO_NNCF, "speedup"), 1)


def _overheads(results: Results) -> Iterator[Target]:
    row, outside = results.get("tiny", "overheads"), "outside the steps"
    served, alone = (row.get(f"command line, {way}", {}) for way in ("served", "no server"))
    yield Target("tiny", "Seconds outside the steps, with `calibrant serve`", served.get(outside, nan), at_most=4)
    yield Target("tiny", "Seconds of a repeat, with `calibrant serve`", served.get("a repeat", nan), at_most=5)
    share = alone.get(outside, nan) / row.get("bare", nan)
    yield Target("tiny", "Time outside the steps with no server / a bare flow and MLflow run", share, at_most=0.5)
