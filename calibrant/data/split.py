"""Divides rows by a hash of their content: duplicates stay together, and a row keeps its split as the data grows.

    0 |-- gate --|------ statistics ------|-- choosing --| 2^64

With few rows the two ends grow inwards until they hold their minimum.
"""

import numpy as np

from calibrant.arrays import Array
from calibrant.config.reading import SplitOptions
from calibrant.data.formats.table import plain_name, quoted
from calibrant.data.generation.spec import Generation
from calibrant.data.stored import StoredRows, content_keys, first_groups, get_index, put_index
from calibrant.errors import InputError
from calibrant.records import Ref
from calibrant.store.documents import Document
from calibrant.store.objects import Store

MIN_GATE_ROWS = 16
MIN_CHOOSING_ROWS = 4
FEW_CALIBRATION_ROWS = 32
# In place of the defaults: a row that is generated from has many positions, and takes many runs.
WHEN_GENERATING = {"max_statistics_rows": 96, "max_choosing_rows": 16, "max_held_out_rows": 128}
CALIBRATED_STEPS, CHOOSING_STEPS = 4, 8


class Splits(Document):
    statistics: Ref
    choosing: Ref
    gate: Ref
    notes: tuple[str, ...]


def split_data(
    store: Store,
    *,
    data: Ref,
    evaluation: Ref | None,
    options: SplitOptions | None,
    generation: Generation | None = None,
) -> Ref:
    """The rows that calibration reads, those that the search reads, and those that only the gate sees.

    Without options, nothing is calibrated and the gate gets all of the data.
    """
    if generation and options:
        usual = {
            key: most for key, most in WHEN_GENERATING.items() if getattr(options, key) == getattr(SplitOptions(), key)
        }
        options = options.model_copy(update=usual)
    stored = StoredRows.get(store, data)
    judged = StoredRows.get(store, evaluation) if evaluation else stored
    notes = list(dict.fromkeys(stored.notes + judged.notes))
    if judged.has_queries:
        _require_queries(get_index(store, judged), MIN_GATE_ROWS + bool(options and not evaluation))
    if options:
        statistics, choosing, gate = _divide(store, stored, judged if evaluation else None, options, notes)
    else:
        gate = get_index(store, judged)
        _require(gate, MIN_GATE_ROWS, "The data", "Add rows: a hundred or more is best.")
        statistics = choosing = gate[:0]

    def select(source: StoredRows, index: Array, steps: int = 0, *, lengthened: bool = True) -> Ref:
        own = generation and generation.model_copy(
            update={
                "takes_batches": source.batched and not source.fixed_batch,
                "lengthened": lengthened and not generation.encoder,
            }
        )
        own = own.before_the_gate(steps) if own and steps else own
        return source.model_copy(update={"index": put_index(store, index), "generation": own}).put(store)

    return Splits(
        statistics=select(stored, statistics, CALIBRATED_STEPS, lengthened=False),
        choosing=select(stored, choosing, CHOOSING_STEPS),
        gate=select(judged, gate),
        notes=tuple(notes),
    ).put(store)


def _divide(
    store: Store, stored: StoredRows, judged: StoredRows | None, options: SplitOptions, notes: list[str]
) -> tuple[Array, Array, Array]:
    rows = get_index(store, stored)
    if judged:
        _check_column_order(stored, judged)
        rows, gate = _keep_apart(rows, get_index(store, judged), options, notes)
    else:
        _require(rows, MIN_GATE_ROWS + 1, "The data", "Add rows: a hundred or more is best.")
        rows, gate = _hold_out(rows, rows, options)
    if (distinct := _distinct(rows)) < FEW_CALIBRATION_ROWS:
        found = (
            "All calibration rows are the same"
            if distinct == 1 < len(rows)
            else f"Only {distinct} distinct rows are left for calibration"
        )
        notes.append(f"{found}, so ranges may not hold on new inputs. A hundred or more varied rows is best.")
    return *_calibration_splits(rows, options, notes), gate


def _check_column_order(stored: StoredRows, judged: StoredRows) -> None:
    for name in stored.features.keys() & judged.features.keys():
        first, second = (list(map(plain_name, rows.features[name])) for rows in (stored, judged))
        if first != second and set(first) == set(second):
            raise InputError(
                f"The data and the evaluation data have the columns of {quoted(name)} in different orders. "
                f"List them in the model's order: --set 'reading.columns.{quoted(name)[1:-1]}=[FIRST, SECOND]'."
            )


def _keep_apart(rows: Array, gate: Array, options: SplitOptions, notes: list[str]) -> tuple[Array, Array]:
    """Calibration and gate rows with nothing in common. The gate keeps its rows if calibration can spare them."""
    _require(gate, MIN_GATE_ROWS, "The evaluation data", "Add rows, or leave out --eval to hold out a part of --data.")
    shared = int(_are_among(gate, rows).sum())
    if not shared:
        return rows, gate
    found = f"{shared} of the {len(gate)} evaluation rows are also calibration rows"
    spared, unseen = _without(rows, gate), _without(gate, rows)
    if _distinct(spared) >= min(FEW_CALIBRATION_ROWS, _distinct(rows) / 2):
        notes.append(f"{found}. They were left out of calibration.")
        return spared, gate
    if _distinct(unseen) >= MIN_GATE_ROWS:
        notes.append(f"{found}. They were left out of the gate.")
        return rows, unseen
    rows, gate = _hold_out(rows, gate, options)
    notes.append(f"{found}. The gate uses {len(gate)} rows, which were left out of calibration.")
    return rows, gate


def _hold_out(rows: Array, candidates: Array, options: SplitOptions) -> tuple[Array, Array]:
    groups = np.unique(candidates["group"])
    count = max(int((groups < options.gate_share * 2.0**64).sum()), MIN_GATE_ROWS)
    gate = _capped(candidates[np.isin(candidates["group"], groups[:count])], options.max_held_out_rows)
    rest = _without(rows, gate)
    if not len(rest):
        raise InputError(
            f"No rows are left for calibration once {len(gate)} are held out for the gate. "
            "Add rows: a hundred or more distinct ones is best."
        )
    return rest, gate


def _calibration_splits(rows: Array, options: SplitOptions, notes: list[str]) -> tuple[Array, Array]:
    groups = np.unique(rows["group"])
    count = int((groups >= (1 - options.choosing_share) * 2.0**64).sum())
    count = max(min(count, len(groups) - MIN_CHOOSING_ROWS), MIN_CHOOSING_ROWS)
    choosing = rows[np.isin(rows["group"], groups[-count:])]
    statistics = _without(rows, choosing)
    if _distinct(statistics) < MIN_CHOOSING_ROWS:
        notes.append("There are too few calibration rows to divide: ranges and precisions come from the same rows.")
        statistics = choosing = rows
    capped = _capped(statistics, options.max_statistics_rows), _capped(choosing, options.max_choosing_rows)
    if len(capped[0]) < len(statistics):
        notes.append(f"Calibration reads {len(capped[0])} of its {len(statistics)} rows (max_statistics_rows).")
    return capped


def _capped(rows: Array, limit: int) -> Array:
    """Repeats are the first to go, so that they cannot crowd out the other rows."""
    if len(rows) <= limit:
        return rows
    _, firsts = np.unique(content_keys(rows), return_index=True)
    return first_groups(rows[np.isin(rows["pair"], rows["pair"][firsts])], limit)


def _without(rows: Array, others: Array) -> Array:
    """The rows that are not among `others`. One sentence of a pair takes its partner along."""
    return rows[~np.isin(rows["pair"], rows["pair"][_are_among(rows, others)])]


def _are_among(rows: Array, others: Array) -> Array:
    """By their content, or by their query."""
    return np.isin(rows["key"], others["key"]) | np.isin(rows["group"], others["group"])


def _distinct(rows: Array) -> int:
    return len(np.unique(rows["key"]))


def _require_queries(rows: Array, needed: int) -> None:
    if (count := len(np.unique(rows["group"]))) < needed:
        raise InputError(
            f"The gate needs {MIN_GATE_ROWS} queries that calibration never sees, and there are {count} in all. "
            "Add queries: a hundred or more is best."
        )


def _require(rows: Array, needed: int, subject: str, fix: str) -> None:
    distinct = _distinct(rows)
    if distinct < needed:
        repeats = "" if distinct == len(rows) else ", all the same" if distinct == 1 else f", only {distinct} distinct"
        raise InputError(
            f"{subject} has too few rows: {len(rows)}{repeats}. "
            f"The gate needs {MIN_GATE_ROWS} distinct rows that calibration never sees. {fix}"
        )
