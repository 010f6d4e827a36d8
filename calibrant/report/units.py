"""Numbers as people read them."""

# What the gate records for an SQNR where there is no error at all.
NO_ERROR_DB = 300


def size(count: float) -> str:
    if count < 1e3:
        return f"{count:.0f} bytes"
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"


def sqnr(decibels: float | None, unit: str = "") -> str:
    return "" if decibels is None else "exact" if decibels >= NO_ERROR_DB else f"{decibels:.1f}{unit}"


def signed_counts(changes: dict[str, int]) -> str:
    return ", ".join(f"{change:+} {name}" for name, change in changes.items())
