"""Stored datasets for tests."""

import onnx
import onnx_ir as ir

from calibrant.config.reading import ReadOptions, SplitOptions
from calibrant.data.dataset import Dataset
from calibrant.data.load import load_data
from calibrant.data.padding import settle_padding
from calibrant.data.split import Splits, split_data
from calibrant.graph.missing_values import data_signature
from calibrant.graph.signature import Port, Signature
from calibrant.store.graphs import get_graph


def signature(inputs, outputs=None):
    """From `{name: (dtype, shape)}`. By default there is one output, with the first input's batch axis."""
    outputs = outputs or {"y": ("float32", (next(iter(inputs.values()))[1][0], 3))}
    inputs, outputs = (
        tuple(Port(name=name, dtype=dtype, shape=shape) for name, (dtype, shape) in ports.items())
        for ports in (inputs, outputs)
    )
    return Signature(inputs=inputs, outputs=outputs)


def store_dataset(store, model, data, *, metric="auto", beside=None, source=None, **options):
    """The Ref of `data` (arrays or lists by input name, and `label`; or a path) as rows for `model`.

    `model` is an ir.Model, a ModelProto, a stored graph's Ref or a Signature. `beside` is the folder of its tokenizer.
    With the Ref of a `source`, that model is asked what its mask means.
    """
    if isinstance(model, str):
        model = get_graph(store, model)
    elif isinstance(model, onnx.ModelProto):
        model = ir.from_proto(model)
    ports = model if isinstance(model, Signature) else data_signature(model)
    uri = beside and str(beside / "model.onnx")
    rows = load_data(store, data, signature=ports, model=uri, options=ReadOptions(**options), metric=metric)
    return settle_padding(store, source=source, signature=ports, rows=rows, outputs=options.get("padded_outputs"))


def open_dataset(store, model, data, **settings):
    return Dataset(store, store_dataset(store, model, data, **settings))


def store_splits(store, model, data, evaluation=None):
    """`Splits` with the default shares."""
    data, evaluation = (None if part is None else store_dataset(store, model, part) for part in (data, evaluation))
    return Splits.get(store, split_data(store, data=data, evaluation=evaluation, options=SplitOptions()))


def rows_of(dataset, name=None):
    """`{row number: its feed as a list}`, without the batch axis. By default of the first input."""
    batches = dataset.batches(1)
    return {int(batch.rows[0]): batch.feeds[name or next(iter(batch.feeds))][0].tolist() for batch in batches}


def labels_of(dataset):
    return {int(batch.rows[0]): batch.labels[0].tolist() for batch in dataset.batches(1)}


def write_tokenizer(folder, words):
    """A BERT-like tokenizer.json: [PAD] is 0, [UNK] 1, [CLS] 2, [SEP] 3, and the words count on from 4."""
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    single = [{"ids": [2]}, {"seq": "A"}, {"ids": [3]}]
    pair = [*single, {"seq": "B", "type_id": 1}, {"ids": [3], "type_id": 1}]
    tokenizer.post_processor = processors.TemplateProcessing(single, pair)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text('{"pad_token": "[PAD]"}')
    return folder
