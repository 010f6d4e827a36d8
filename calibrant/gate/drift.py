"""How much of new data an older model's ranges would clip."""

import numpy as np
import pyarrow as pa

from calibrant.quant.calibrate.statistics import Statistics, read_sample
from calibrant.quant.spec.encoding import get_encodings
from calibrant.quant.spec.fit import Fit
from calibrant.quant.spec.plan import Plan
from calibrant.records import Ref
from calibrant.store.documents import put_table
from calibrant.store.objects import Store

SCHEMA = pa.schema({"variable": pa.string(), "clipped_share": pa.float64()})


def measure_drift(store: Store, *, plan: Ref, statistics: Ref, fit: Ref) -> Ref:
    """`statistics` are of the new data, on the graph and plan that `fit` came from."""
    variables, seen = Plan.get(store, plan).variables, Statistics.get(store, statistics).variables
    rows = []
    for index, encoding in get_encodings(store, Fit.get(store, fit).scales).items():
        if index in seen:
            values, (low, high) = read_sample(store, seen[index]).values, encoding.limits
            if matters := variables[index].matters:
                values = np.clip(values, matters.low, matters.high)
            clipped = (values < low - encoding.channel_scales / 2) | (values > high + encoding.channel_scales / 2)
            rows.append({"variable": variables[index].value, "clipped_share": clipped.mean()})
    return put_table(store, pa.Table.from_pylist(rows, SCHEMA))
