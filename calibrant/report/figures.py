"""The report's four charts, from a run's account. One with nothing to show is None."""

import math
from collections.abc import Sequence

from calibrant.evaluate.accumulator import decibels
from calibrant.quant.spec.choice import Trial
from calibrant.report import charts
from calibrant.report.account import LayerRow, Scale
from calibrant.report.charts import Chart, Mark

# Beyond this, a layer is as good as exact, and would only flatten the others' marks.
EXACT_DB = 80


def depth_chart(layers: Sequence[LayerRow]) -> Chart | None:
    marks = [
        Mark(number, layer.sqnr_db, layer.precision, f"{number}. {layer.name}: {layer.sqnr_db:.1f} dB")
        for number, layer in enumerate(layers, 1)
        if layer.sqnr_db is not None and layer.sqnr_db < EXACT_DB
    ]
    if not marks:
        return None
    up = charts.linear("SQNR, dB", [mark.y for mark in marks])
    return Chart(charts.counting("layer", len(layers)), up, marks, joined=True)


def sensitivity_chart(layers: Sequence[LayerRow]) -> Chart | None:
    felt = {number: -decibels(layer.sensitivity) for number, layer in enumerate(layers, 1) if layer.sensitivity}
    if not felt:
        return None
    up = charts.linear("noise at the outputs, dB", [max(level, -EXACT_DB) for level in felt.values()])
    marks = [
        Mark(number, felt[number], layer.precision, f"{number}. {layer.name}: {felt[number]:.1f} dB", base=up.low)
        for number, layer in enumerate(layers, 1)
        if number in felt
    ]
    return Chart(charts.counting("layer", len(layers)), up, marks)


def range_chart(scales: Sequence[Scale]) -> Chart | None:
    marks = []
    for number, each in enumerate(scales, 1):
        seen, kept = f"{each.seen_low:.3g} to {each.seen_high:.3g}", f"{each.clip_low:.3g} to {each.clip_high:.3g}"
        title = f"{number}. {each.variable}: seen {seen}, clipped at {kept}"
        if each.seen_low <= each.seen_high:
            marks.append(Mark(number, each.seen_high, "seen", title, base=each.seen_low))
        marks.append(Mark(number, each.clip_high, "kept", title, base=each.clip_low))
    values = [value for mark in marks for value in (mark.y, mark.base or 0) if math.isfinite(value)]
    if not values:
        return None
    return Chart(charts.counting("variable", len(scales)), charts.signed_logarithmic("value", values), marks)


def search_chart(trials: Sequence[Trial]) -> Chart | None:
    """Where no timing entered, the trials are set out in their order."""
    if not trials:
        return None
    speeds = [trial.predicted_speedup for trial in trials if trial.predicted_speedup is not None]
    is_timed = len(speeds) == len(trials)
    marks = [
        Mark(
            speeds[index] if is_timed else index + 1,
            trial.budget_share,
            "chosen" if trial.chosen else "accepted" if trial.accepted else "rejected",
            f"Trial {index + 1}: {trial.sqnr_db:.1f} dB, {trial.budget_share:.3g} of the error allowed",
        )
        for index, trial in sorted(enumerate(trials), key=lambda entry: entry[1].chosen)
    ]
    across = charts.linear("predicted speed-up", speeds) if is_timed else charts.counting("trial", len(trials))
    up = charts.logarithmic("error over the error allowed", [1, *(trial.budget_share for trial in trials)])
    return Chart(across, up, marks, rule=(1, "the gate"))
