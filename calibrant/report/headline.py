"""The few figures that sum up a judged model."""

import math
from collections.abc import Mapping

from calibrant.report.units import size, sqnr

PHASES = {"prompt": "Reading a prompt", "token": "Generating a token"}


def headline(metrics: Mapping[str, float]) -> dict[str, str]:
    """By title, from the gate's figures."""
    figures = {}
    if "metric_int8" in metrics:
        figures["Task metric"] = f"{metrics['metric_int8']:#.4g} (FP32 {metrics.get('metric_fp32', math.nan):#.4g})"
    if "kl" in metrics:
        figures["KL"] = f"{metrics['kl']:.2g}"
    if "sqnr_db" in metrics:
        figures["SQNR"] = sqnr(metrics["sqnr_db"], " dB")
    figures["Size"] = f"{size(metrics['size_int8_bytes'])} ({metrics['size_ratio']:.2f}x)"
    speeds = {f"{phase.capitalize()} speed": metrics[key] for phase in PHASES if (key := f"{phase}_speedup") in metrics}
    return figures | {title: f"{speed:.2f}x" for title, speed in (speeds or {"Speed": metrics["speedup"]}).items()}
