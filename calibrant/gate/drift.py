"""How much of new data an older model's ranges would clip."""

import numpy as np
import pyarrow as pa

from calibrant.graph.signature import signature_of
from calibrant.quant.calibrate.statistics import Statistics, read_sample
from calibrant.quant.spec.encoding import get_encodings
from calibrant.quant.spec.fit import Fit
from calibrant.quant.spec.plan import Plan
from calibrant.records import Ref
from calibrant.results import Champion
from calibrant.store.documents import get_table, put_table
from calibrant.store.graphs import get_graph
from calibrant.store.objects import Store
from calibrant.store.runs import runs_folder
from calibrant.store.verify import read_run

SCHEMA = pa.schema({"variable": pa.string(), "clipped_share": pa.float64()})


class UnknownDrift(Exception):
    """Says why the serving model's scales cannot be tried on the new data."""


def serving_scales(store: Store, champion: Champion, new_graph: Ref) -> tuple[Ref, Ref, Ref]:
    """The serving model's float graph, plan and fit."""
    record = read_run(runs_folder(store) / f"{champion.run_id}.json")
    made = record.artifacts if record else None
    graph, plan, fit = (made.check_passes, made.plan, made.fit) if made else (None, None, None)
    if not (graph and plan and fit and all(map(store.is_intact, (graph, plan, fit)))):
        raise UnknownDrift(f"this home does not hold the scales of version {champion.version}")
    if graph != new_graph and _inputs(store, graph) != _inputs(store, new_graph):
        raise UnknownDrift(f"version {champion.version} takes other inputs")
    return graph, plan, fit


def measure_drift(store: Store, *, plan: Ref, statistics: Ref, fit: Ref) -> Ref:
    """`statistics` are of the new data, on the graph and plan that `fit` came from."""
    variables, seen = Plan.get(store, plan).variables, Statistics.get(store, statistics)
    rows = []
    for index, encoding in get_encodings(store, Fit.get(store, fit).scales).items():
        if index in seen.variables:
            sample, (low, high) = read_sample(store, seen.variables[index]), encoding.limits
            values = sample.values[~np.isin(sample.keys, np.array(seen.noisy_keys, np.uint64))]
            if matters := variables[index].matters:
                values = np.clip(values, matters.low, matters.high)
            clipped = (values < low - encoding.channel_scales / 2) | (values > high + encoding.channel_scales / 2)
            rows.append({"variable": variables[index].value, "clipped_share": clipped.sum() / max(clipped.size, 1)})
    return put_table(store, pa.Table.from_pylist(rows, SCHEMA))


def drift_note(store: Store, champion: Champion, drift: Ref) -> str:
    shares = get_table(store, drift).to_pylist()
    share, variable = max(((row["clipped_share"], row["variable"]) for row in shares), default=(0, ""))
    clipped = f"{share:.3%} of {variable!r}, and no more of any other variable" if share else "none of this data"
    return f"Drift: the scales of version {champion.version} would clip {clipped}."


def _inputs(store: Store, graph: Ref) -> list[tuple[object, ...]]:
    return signature_of(get_graph(store, graph)).takes
