"""Which files of a folder make its model, in the layouts of Optimum, sentence-transformers and transformers.js."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from calibrant.errors import InputError
from calibrant.modelio.optimum_command import export_advice

ENCODER, MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
DECODER, WITH_PAST = "decoder_model.onnx", "decoder_with_past_model.onnx"
DECODERS = {MERGED, DECODER, WITH_PAST}
# What Calibrant leaves in a folder that it wrote.
RECEIPT = "calibrant.json"
# A list of what to take, not of what to leave: a folder may also hold samples and secrets.
COMPANION = re.compile(
    r"((tokenizer|generation|(pre|video_pre)?processor|sentence_\w+|router)_)?config(_sentence_transformers)?\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|chat_template|normalizer|modules|([\w-]*_)?vocab[\w-]*)\.json"
    r"|(vocab|merges|dict)[\w.-]*\.txt|(spiece|spm|sentencepiece|tokenizer)[\w.-]*\.model"
    r"|[\w.-]+\.(spm|tiktoken|jinja|codes)|README\.md|(LICEN[CS]E|NOTICE)[\w.-]*"
    r"|(configuration|modeling|tokenization|processing|image_processing|feature_extraction|custom)_\w+\.py"
)
# sentence-transformers runs these after the ONNX file, with weights of their own.
LATER_MODULE = re.compile(r"([1-9]\d?_[A-Z]\w*|additional_chat_templates)/[\w.-]+\.(json|safetensors|bin|jinja)")
MOST_NAMED = 8


@dataclass(frozen=True)
class FolderFiles:
    """All as paths below the folder."""

    models: tuple[str, ...]
    """In the order in which they run."""
    branches: tuple[str, ...]
    """The files that a merged decoder was made of, going by their names."""
    companions: tuple[str, ...]
    others: tuple[str, ...]

    @classmethod
    def at(cls, folder: Path) -> Self:
        return cls.among(list_folder(folder), str(folder), exported_from=folder)

    @classmethod
    def among(cls, names: Iterable[str], address: str, *, exported_from: str | Path) -> Self:
        paths = sorted(path for path in map(PurePosixPath, names) if not any(p.startswith(".") for p in path.parts))
        results = {path.parts[0] for path in paths if path.parts[1:] == (RECEIPT,)}
        paths = [path for path in paths if path.parts[0] not in results and path.name != RECEIPT]
        graphs = [path for path in paths if path.suffix == ".onnx"]
        if not graphs:
            is_exportable = PurePosixPath("config.json") in paths or isinstance(exported_from, str)
            advice = export_advice(exported_from) if is_exportable else "Name the model's file, or its folder."
            raise InputError(f"{address} has no ONNX file. {advice}")
        places = {path.parent for path in graphs}
        place = next((each for each in map(PurePosixPath, ("", "onnx")) if each in places), None)
        if place is None and len(places) > 1:
            raise _several(address, graphs)
        place = place or places.pop()
        originals = _without_variants([path.name for path in graphs if path.parent == place])
        if not (chosen := _running_order(originals)):
            raise _several(address, [place / name for name in sorted(originals)])
        models = tuple(str(place / name) for name in chosen)
        branches = tuple(str(place / name) for name in (DECODER, WITH_PAST) if MERGED in chosen and name in originals)
        companions = tuple(
            str(path)
            for path in paths
            if LATER_MODULE.fullmatch(str(path))
            or (COMPANION.fullmatch(path.name) and place.is_relative_to(path.parent))
        )
        used = {*models, *branches, *companions}
        others = (str(path) for path in paths if str(path) not in used and not str(path).startswith(models + branches))
        return cls(models, branches, companions, tuple(others))

    @property
    def notes(self) -> tuple[str, ...]:
        names = (
            name if name.endswith(".onnx") else name.partition("/")[0] for name in self.others if ".onnx_" not in name
        )
        places = {name.partition("/")[0] for name in self.models + self.companions}
        ordered = sorted(set(names) - places, key=lambda name: (not name.endswith(".onnx"), name))
        return (f"Passed over, and not in the result: {_listed(ordered)}.",) if ordered else ()


def list_folder(folder: Path) -> list[str]:
    """As deep as any layout goes."""
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"You have no permission to read {folder}.")
    paths = (path for pattern in ("*", "*/*", "*/onnx/*") for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths if not path.is_dir()]


def _without_variants(names: Sequence[str]) -> set[str]:
    """Tools name what they make of model.onnx after it: model_quantized.onnx, model_fp16.onnx, model_O2.onnx."""
    starts = tuple(name.removesuffix(".onnx") + mark for name in names for mark in "_-")
    return {
        name
        for name in names
        if name in DECODERS or not (name.startswith(starts) or f"{name.rsplit('.', 2)[0]}.onnx" in set(names) - {name})
    }


def _running_order(names: set[str]) -> list[str]:
    if len(names) == 1:
        return list(names)
    if names - DECODERS == {"model.onnx"}:  # Optimum now exports a language model as one file, and prefers it.
        return ["model.onnx"]
    if names - DECODERS - {ENCODER} or names.isdisjoint((MERGED, DECODER)):
        return []
    return [name for name in ((ENCODER, MERGED) if MERGED in names else (ENCODER, DECODER, WITH_PAST)) if name in names]


def _several(address: str, files: Sequence[PurePosixPath]) -> InputError:
    return InputError(
        f"{address} holds models that are not an encoder and its decoder: {_listed(list(map(str, files)))}. "
        f"Name one file at a time, such as {address.rstrip('/')}/{files[0]}."
    )


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
