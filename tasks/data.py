"""Steps on the user's samples."""

from dataclasses import dataclass
from typing import Any

from calibrant.config.reading import ReadOptions
from calibrant.data import load as loading
from calibrant.data import split as splitting
from calibrant.errors import CalibrantError
from calibrant.graph.signature import Signature
from calibrant.records import Ref
from calibrant.store.objects import Store
from calibrant.tasks.step import Step


@dataclass(frozen=True)
class Samples:
    """Data as the user gave it, and what it is read for."""

    data: object
    digest: str
    model: str | None
    """The address that a tokenizer or a preprocessor is looked for beside."""
    signature: Signature


def _load_data(store: Store, *, source: Ref, samples: Samples, options: ReadOptions, metric: str) -> Ref:
    """Reads the samples into rows that the source model can run."""
    rows = loading.load_data(
        store, samples.data, signature=samples.signature, model=samples.model, options=options, metric=metric
    )
    if loading.data_digest(samples.data, model=samples.model, options=options) not in (None, samples.digest):
        raise CalibrantError(f"{samples.data} changed while it was being read. Run the job again.")
    return rows


def _data_content(arguments: dict[str, Any]) -> dict[str, object]:
    """Of the model only its signature counts, so new weights do not have the data read again."""
    samples = arguments["samples"]
    return {"sha256": samples.digest, "signature": samples.signature} | {
        name: arguments[name] for name in ("options", "metric")
    }


load_data = Step("load-data", _load_data, identify=_data_content, local=True)
split_data = Step("split", splitting.split_data)
