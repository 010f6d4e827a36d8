"""The gate's fidelity rules. The search and the verdict both read them from here."""

import math
from collections.abc import Iterator, Sequence

from calibrant.config.gate import GateOptions
from calibrant.evaluate.accumulator import Deviation, decibels
from calibrant.evaluate.outputs import CLASS_SCORES
from calibrant.results import Check

ROWS_SHOWN = 5
# Against flatter scores than this, the KL limit shrinks in step: else a model that answers nothing would pass.
SHARP_NATS = 0.25
# Below this, a KL divergence is the rounding of float32.
LEAST_SHARPNESS = 1e-5
# Likewise where a smaller share of elements than this is not 0, as in the mask of a small object.
DENSE_SHARE = 0.02
# One row may have this many times the mean's KL limit: 0.4 to 1 nat by default.
ROW_KL_TIMES = 16, 40
# Between those, this many for each nat of sharpness: by default, three quarters of the error of no answer.
ROW_KL_TIMES_A_NAT = 30
# One row may be this much noisier than the worst twentieth.
ROW_SLACK_DB = 4


def fidelity_checks(deviation: Deviation, options: GateOptions) -> Iterator[tuple[Check, float]]:
    """Each check on an output or part, with its error over the error allowed."""

    def check(name: str, error: float, allowed: float, message: str) -> tuple[Check, float]:
        # The slack keeps 99 of 100 from missing 99% by a rounding error.
        budget_share = 0.0 if error == 0 else error / (allowed * (1 + 1e-12)) if allowed and error > 0 else math.inf
        message = f"{deviation.title}: {message}"
        return Check(name=name, passed=budget_share <= 1, message=message, budget_share=budget_share), budget_share

    if rows := deviation.misshapen_rows:
        yield check("shape", 1, 0, f"its shape or type differs from FP32's on {list_rows(rows)}")
        return
    if rows := deviation.not_finite_rows:
        yield check("finite", 1, 0, f"NaN or infinity differs from FP32 on {list_rows(rows)}")
    rarest = f" at worst, on {list_rows(deviation.rarest_rows)}"
    if deviation.kind in CLASS_SCORES:
        allowed = options.max_kl * min(1, max(deviation.sharpness, LEAST_SHARPNESS) / SHARP_NATS)
        why = ", as FP32's scores are nearly flat" if allowed < options.max_kl else ""
        how = " through a sigmoid" * (deviation.kind == "sigmoid")
        message = f"KL divergence {deviation.kl:.3g} nats{how} (at most {allowed:.3g}{why})"
        yield check("kl", deviation.kl, allowed, message)
        if (kl := deviation.sigmoid_kl) is not None:
            message = f"KL divergence {kl:.3g} nats if it is read through a sigmoid (at most {options.max_kl:.3g})"
            yield check("sigmoid_kl", kl, options.max_kl, message)
        if (kl := deviation.rarest_error) is not None:
            fewest, most = ROW_KL_TIMES
            allowed = max(fewest * allowed, options.max_kl * min(most, ROW_KL_TIMES_A_NAT * deviation.sharpness))
            yield check("ruined_row", kl, allowed, f"KL divergence {kl:.3g} nats{rarest} (at most {allowed:.3g})")
    elif deviation.kind == "detections":
        least = options.min_detection_agreement
        message = f"agreement {deviation.agreement:.3f} with FP32's {deviation.boxes} detections (at least {least:g})"
        yield check("detections", 1 - deviation.agreement, 1 - least, message)
        message = f"SQNR {decibels(deviation.noise):.1f} dB of their scores (at least {options.min_sqnr_db:g})"
        yield check("sqnr", deviation.noise, 10 ** (-options.min_sqnr_db / 10), message)
        if (ruin := deviation.rarest_error or 0) > 1:
            yield check("ruined_row", ruin, 1, f"most detections differ on {list_rows(deviation.rarest_rows)}")
    elif deviation.kind == "exact":
        density = min(1, deviation.sharpness / DENSE_SHARE) or 1
        allowed, why = (1 - options.min_agreement) * density, ", as FP32's are nearly all 0" * (density < 1)
        message = f"{100 * deviation.agreement:.5g}% of elements agree (at least {100 * (1 - allowed):.5g}%{why})"
        yield check("agreement", 1 - deviation.agreement, allowed, message)
    else:
        for name, noise, floor, where in (
            ("sqnr", deviation.noise, options.min_sqnr_db, ""),
            ("worst_rows", deviation.worst_noise, options.min_worst_sqnr_db, " on the worst twentieth of rows"),
            ("ruined_row", deviation.rarest_error, options.min_worst_sqnr_db - ROW_SLACK_DB, rarest),
        ):
            if noise is not None:
                message = f"SQNR {decibels(noise):.1f} dB{where} (at least {floor:g})"
                yield check(name, noise, 10 ** (-floor / 10), message)


def list_rows(rows: Sequence[int]) -> str:
    shown = ", ".join(map(str, sorted(rows)[:ROWS_SHOWN]))
    more = f" and {len(rows) - ROWS_SHOWN} more" if len(rows) > ROWS_SHOWN else ""
    return f"row{'s' * (len(rows) > 1)} {shown}{more}"
