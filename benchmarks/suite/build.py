"""Exports pretrained models to ONNX and writes their data splits.

python -m suite.build DATA OUT CASE...
"""

import csv
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from PIL import Image

SPLITS = ("calib", "eval", "test")
IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TOKENS = ["input_ids", "attention_mask"]


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str], **fixed: object) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


def pretrained(auto: type, repo: str) -> torch.nn.Module:
    return auto.from_pretrained(repo, attn_implementation="eager")


def timm_model(name: str) -> torch.nn.Module:
    # timm imports torchvision, which does not load beside the CPU build of torch; export needs none of it.
    for part in (
        "",
        ".transforms",
        ".transforms.functional",
        ".ops",
        ".ops.misc",
        ".models",
        ".models.feature_extraction",
        ".datasets",
    ):
        sys.modules["torchvision" + part] = MagicMock()
    sys.modules["torchvision.ops.misc"].FrozenBatchNorm2d = type("Frozen", (torch.nn.Module,), {})
    import timm

    return timm.create_model(name, pretrained=True)


def export_text(case: Path, model: torch.nn.Module, **fixed: object) -> None:
    """With the dynamo exporter; export_vision uses the TorchScript one, so both dialects are met."""
    ids, mask = torch.randint(1000, 2000, (2, 16)), torch.ones(2, 16, dtype=torch.long)
    mask[1, 10:] = 0
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("seq", max=512)}
    torch.onnx.export(
        FirstOutput(model, TOKENS, **fixed).eval(),
        (ids, mask),
        case / "model.onnx",
        input_names=TOKENS,
        output_names=["output"],
        dynamic_shapes=((axes, axes),),
        dynamo=True,
        external_data=False,
        verbose=False,
    )


def export_vision(case: Path, model: torch.nn.Module) -> None:
    if isinstance(model, hf.PreTrainedModel):
        model = FirstOutput(model, ["pixel_values"])
    torch.onnx.export(
        model.eval(),
        (torch.randn(2, 3, 224, 224),),
        case / "model.onnx",
        input_names=["pixel_values"],
        output_names=["output"],
        opset_version=17,
        dynamo=False,
        dynamic_axes={"pixel_values": {0: "batch"}, "output": {0: "batch"}},
    )


def table(path: Path) -> list[dict[str, str]]:
    tabs = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, **tabs))


def write_sentences(case: Path, repo: str, names: list[str], *splits: list[dict[str, str]]) -> None:
    tokenizer = hf.AutoTokenizer.from_pretrained(repo)
    tokenizer.save_pretrained(case)
    for split, rows in zip(SPLITS, splits, strict=True):
        if split == "test":  # similar lengths share a batch, as a server would arrange
            rows = sorted(rows, key=lambda row: len(row["sentence"]))
        encoded = tokenizer(
            [row["sentence"] for row in rows], truncation=True, max_length=128, return_token_type_ids=True
        )
        columns = {name: encoded[name] for name in names}
        if "label" in rows[0]:
            columns["label"] = [int(row["label"]) for row in rows]
        pq.write_table(pa.table(columns), case / f"{split}.parquet")


def sts_splits(data: Path) -> list[list[dict[str, str]]]:
    seen: set[str] = set()
    splits = []
    for name, count in (("train", 256), ("dev", 400), ("test", 500)):
        sentences = sorted({row["sentence1"] for row in table(data / f"stsb/{name}.csv")} - seen)
        picked = np.random.default_rng(0).permutation(sentences)[:count].tolist()
        seen.update(picked)
        splits.append([{"sentence": sentence} for sentence in picked])
    return splits


def write_photos(data: Path, case: Path, norm: tuple, counts: tuple[int, int, int], labelled: bool = True) -> None:
    rows = iter(np.random.default_rng(0).permutation(table(data / "photos/labels.csv")))
    mean, std = (np.float32(values).reshape(3, 1, 1) for values in norm)
    for split, count in zip(SPLITS, counts, strict=True):
        picked = [next(rows) for _ in range(count)]
        crops = [
            Image.open(data / "photos/images" / row["file"]).convert("RGB").crop((16, 16, 240, 240)) for row in picked
        ]
        pixels = np.stack([np.asarray(crop, np.float32).transpose(2, 0, 1) for crop in crops])
        labels = {"label": [int(row["label"]) for row in picked]} if labelled else {}
        np.savez(case / f"{split}.npz", pixel_values=np.ascontiguousarray((pixels / 255 - mean) / std), **labels)


def minilm(data: Path, case: Path) -> dict:
    repo = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repo, "onnx/model.onnx"), case / "model.onnx")
    write_sentences(case, repo, [*TOKENS, "token_type_ids"], *sts_splits(data))
    return {"task": "embed", "family": "transformer", "batch": 8}


def distilbert(data: Path, case: Path) -> dict:
    repo = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    export_text(case, pretrained(hf.AutoModelForSequenceClassification, repo))
    dev = table(data / "sst2/dev.tsv")
    write_sentences(case, repo, TOKENS, table(data / "sst2/train.tsv")[:256], dev[::2], dev[1::2])
    return {"task": "classify", "family": "transformer", "batch": 8}


def distilgpt2(data: Path, case: Path) -> dict:
    repo = "distilbert/distilgpt2"
    export_text(case, pretrained(hf.AutoModelForCausalLM, repo), use_cache=False)
    ids = hf.AutoTokenizer.from_pretrained(repo)((data / "wikitext2/test.raw.txt").read_text("utf-8"))["input_ids"]
    windows = np.random.default_rng(0).permutation(np.reshape(ids[: len(ids) // 128 * 128], (-1, 128)))
    for split, rows in zip(SPLITS, np.split(windows[:112], [48, 80]), strict=True):
        columns = {"input_ids": rows.tolist(), "attention_mask": np.ones_like(rows).tolist()}
        pq.write_table(pa.table(columns), case / f"{split}.parquet")
    return {"task": "language", "family": "transformer", "batch": 2}


def resnet50(data: Path, case: Path) -> dict:
    repo = "microsoft/resnet-50"
    export_vision(case, hf.AutoModelForImageClassification.from_pretrained(repo))
    shutil.copyfile(hf_hub_download(repo, "preprocessor_config.json"), case / "preprocessor_config.json")
    write_photos(data, case, IMAGENET, (128, 200, 300))
    return {"task": "classify", "family": "cnn", "batch": 4}


def mobilenetv2(data: Path, case: Path) -> dict:
    export_vision(case, timm_model("mobilenetv2_100.ra_in1k"))
    write_photos(data, case, IMAGENET, (128, 372, 500))
    return {"task": "classify", "family": "cnn", "batch": 4}


def mobilenetv3(data: Path, case: Path) -> dict:
    export_vision(case, timm_model("mobilenetv3_small_100.lamb_in1k"))
    write_photos(data, case, IMAGENET, (128, 372, 500))
    return {"task": "classify", "family": "cnn", "batch": 4}


def vit(data: Path, case: Path) -> dict:
    export_vision(case, pretrained(hf.AutoModelForImageClassification, "google/vit-base-patch16-224"))
    write_photos(data, case, ((0.5,) * 3, (0.5,) * 3), (64, 100, 100))
    return {"task": "classify", "family": "transformer", "batch": 4}


def dinov2(data: Path, case: Path) -> dict:
    export_vision(case, pretrained(hf.AutoModel, "facebook/dinov2-small"))
    write_photos(data, case, IMAGENET, (64, 100, 100), labelled=False)
    return {"task": "embed", "family": "transformer", "batch": 4}


def roberta(data: Path, case: Path) -> dict:
    repo = "FacebookAI/roberta-base"
    export_text(case, pretrained(hf.AutoModel, repo))
    write_sentences(case, repo, TOKENS, *sts_splits(data))
    return {"task": "embed", "family": "transformer", "batch": 8}


def resnet18(data: Path, case: Path) -> dict:
    export_vision(case, timm_model("resnet18.a1_in1k"))
    write_photos(data, case, IMAGENET, (128, 200, 300))
    return {"task": "classify", "family": "cnn", "batch": 4}


SUITE = (minilm, distilbert, distilgpt2, resnet50, mobilenetv2, mobilenetv3, vit)
BUILDERS = {builder.__name__: builder for builder in (*SUITE, dinov2, roberta, resnet18)}

if __name__ == "__main__":
    for name in sys.argv[3:]:
        folder = Path(sys.argv[2], name)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "case.json").write_text(json.dumps(BUILDERS[name](Path(sys.argv[1]), folder)))
