"""Compares Calibrant's pixels with those of transformers, and records figures of the latter for the tests.

    python benchmarks/image_processors.py PYTHON... [--record]

Each PYTHON is an interpreter that has transformers. The first is the judge. Others are reported, since the defaults of
a few classes changed between versions.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

TESTS = Path(__file__).parents[1] / "tests"
RECORD = TESTS / "data" / "prepare" / "transformers_pixels.json"
sys.path.insert(0, str(TESTS))
from support.pictures import SIZES, figures, picture  # noqa: E402

TOLERANCE = 1e-4
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
BOX = {"height": 96, "width": 128}
CLASSES = (
    *("Beit", "Bit", "Blip", "CLIP", "ConditionalDetr", "ConvNext", "DeformableDetr", "DeiT", "Detr"),
    *("DPT", "EfficientNet", "GLPN", "Levit", "MobileNetV1", "MobileNetV2", "MobileViT", "Pvt", "RTDetr", "Segformer"),
    *("Siglip", "ViT", "Yolos"),
)
CASES = [
    *((f"{name}ImageProcessor", {}) for name in CLASSES),
    ("BeitFeatureExtractor", {"size": 64, "crop_size": 48, "do_center_crop": False, "reduce_labels": True}),
    ("BeitImageProcessor", {"size": BOX, "crop_size": 81, "do_center_crop": True, "resample": 2}),
    ("BitImageProcessor", {"size": {"shortest_edge": 64}, "crop_size": {"height": 55, "width": 49}, **IMAGENET}),
    ("CLIPFeatureExtractor", {"size": 64, "crop_size": 64}),
    ("CLIPImageProcessor", {"size": 64, "do_center_crop": False}),
    ("ConvNextFeatureExtractor", {"size": 224, "crop_pct": 0.875, "resample": 3, **IMAGENET}),
    ("ConvNextImageProcessorFast", {"size": {"shortest_edge": 64}, "resample": 2, "crop_size": None, "do_pad": None}),
    ("DeiTFeatureExtractor", {"size": 72, "crop_size": 63, **IMAGENET}),
    ("DetrFeatureExtractor", {"size": 100, "max_size": 140, "format": "coco_detection"}),
    ("DetrImageProcessor", {"size": {"shortest_edge": 90, "longest_edge": 127}, "pad_size": {**BOX, "height": 128}}),
    ("DetrImageProcessor", {"size": {"max_height": 96, "max_width": 128}, "do_pad": True, "pad_size": BOX}),
    ("DPTFeatureExtractor", {"size": 70, "ensure_multiple_of": 32}),
    ("DPTImageProcessor", {"size": BOX, "keep_aspect_ratio": True, "ensure_multiple_of": 14, **IMAGENET}),
    ("DPTImageProcessor", {"do_resize": False, "do_rescale": False, "do_pad": True, "size_divisor": 32}),
    ("EfficientNetImageProcessor", {"size": BOX, "resample": 0, "include_top": True, **IMAGENET}),
    ("EfficientNetImageProcessor", {"size": 64, "resample": 2, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("EfficientNetImageProcessor", {"resample": 2, "do_center_crop": True, "do_normalize": False, **IMAGENET}),
    ("EfficientNetImageProcessor", {"size": 64, "resample": 2, "include_top": False, "rescale_offset": True}),
    ("GLPNFeatureExtractor", {"size_divisor": 24}),
    ("MobileNetV1FeatureExtractor", {"size": 64, "crop_size": 56}),
    ("MobileNetV2ImageProcessor", {"size": {"shortest_edge": 41}, "crop_size": {"height": 64, "width": 50}}),
    ("MobileViTFeatureExtractor", {"size": 72, "crop_size": 64, "resample": 2, "do_flip_channels": True}),
    ("MobileViTImageProcessor", {"size": 72, "crop_size": 64, "resample": 2, "do_flip_channel_order": False}),
    ("RTDetrImageProcessor", {"size": BOX, "do_normalize": False, **IMAGENET}),
    ("RTDetrImageProcessor", {"size": {"max_height": 96, "max_width": 128}, "do_pad": True, "pad_size": BOX}),
    ("SegformerFeatureExtractor", {"size": 64, "reduce_labels": True}),
    ("SiglipImageProcessor", {"size": BOX, "processor_class": "SiglipProcessor"}),
    ("ViTFeatureExtractor", {"size": 64}),
    ("ViTImageProcessorFast", {"size": BOX, "do_normalize": False, "data_format": "channels_first", "device": None}),
    ("YolosFeatureExtractor", {"size": 100, "max_size": 140}),
    ("YolosImageProcessor", {"size": {"shortest_edge": 90, "longest_edge": 1333}}),
]
CONFIGS = [
    {"feature_extractor_type" if "Feature" in name else "image_processor_type": name, **keys} for name, keys in CASES
]


def save_references(folder: Path) -> None:
    """Runs where transformers is. Its classes that resize with Pillow are the reference."""
    import transformers

    for at, (name, _) in enumerate(CASES):
        plain = name.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast")
        kind = getattr(transformers, f"{plain}Pil", None) or getattr(transformers, plain)
        processor = kind.from_pretrained(folder / str(at))
        images = (Image.open(folder / f"{number}.png").convert("RGB") for number in range(len(SIZES)))
        np.savez(folder / str(at) / "pixels.npz", *(processor(image)["pixel_values"][0] for image in images))
    print(f"transformers {transformers.__version__}")


def compare(python: str, folder: Path) -> tuple[int, list[dict[str, object]]]:
    """How many files give other pixels, and the figures of the reference."""
    from calibrant.config.reading import ImageOptions
    from calibrant.data.prepare.images import ImagePreparer
    from calibrant.graph.signature import Port

    subprocess.run([python, __file__, "--references", folder], check=True)
    port, wrong, records = Port(name="x", dtype="float32", shape=("batch", 3, "height", "width")), 0, []
    for at, config in enumerate(CONFIGS):
        preparer = ImagePreparer(port, ImageOptions(), folder / str(at) / "preprocessor_config.json")
        theirs = list(np.load(folder / str(at) / "pixels.npz").values())
        ours = [preparer.prepare(folder / f"{number}.png") for number in range(len(SIZES))]
        gap = max(abs(a - b).max() if a.shape == b.shape else np.inf for a, b in zip(ours, theirs, strict=True))
        if gap > TOLERANCE:
            wrong += 1
            print(f"  differs by {gap:.2g}: {json.dumps(config)}")
        records.append({"config": config, "figures": list(map(figures, theirs))})
    print(f"  {len(CONFIGS) - wrong} of {len(CONFIGS)} files give the same pixels, within {TOLERANCE}")
    return wrong, records


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="*")
    parser.add_argument("--record", action="store_true", help=f"write {RECORD.name}")
    parser.add_argument("--references", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.references:
        save_references(arguments.references)
        return 0
    if not arguments.pythons:
        parser.error("name an interpreter that has transformers")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for number in range(len(SIZES)):
            picture(number).save(folder / f"{number}.png")
        for at, config in enumerate(CONFIGS):
            (folder / str(at)).mkdir()
            (folder / str(at) / "preprocessor_config.json").write_text(json.dumps(config))
        (wrong, records), *_ = (compare(python, folder) for python in arguments.pythons)
    if arguments.record:
        RECORD.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
