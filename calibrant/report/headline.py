"""The few figures that sum up a judged model."""

import math
from collections.abc import Mapping

from calibrant.report.units import size, sqnr

PHASES = {"prompt": "Reading a prompt", "token": "Generating a token"}


def headline(metrics: Mapping[str, float]) -> dict[str, str]:
    """By title, from the gate's figures."""
    figures = {"SQNR": sqnr(metrics["sqnr_db"], " dB")} if "sqnr_db" in metrics else {}
    figures["Size"] = f"{size(metrics['size_int8_bytes'])} ({metrics['size_ratio']:.2f}x)"
    speeds = {f"{phase.capitalize()} speed": metrics[key] for phase in PHASES if (key := f"{phase}_speedup") in metrics}
    figures |= {title: f"{speed:.2f}x" for title, speed in (speeds or {"Speed": metrics["speedup"]}).items()}
    if "kl" in metrics:
        figures["KL"] = f"{metrics['kl']:.2g}"
    if "metric_int8" in metrics:
        figures["Metric"] = f"{metrics['metric_int8']:#.4g} (FP32 {metrics.get('metric_fp32', math.nan):#.4g})"
    return figures
