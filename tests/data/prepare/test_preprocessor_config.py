import json
from pathlib import Path

import numpy as np
import pytest
from support.pictures import SIZES, figures, picture

from calibrant.config.reading import ImageOptions, ReadOptions
from calibrant.data.formats.table import CellError
from calibrant.data.prepare.companions import Companions
from calibrant.data.prepare.images import ImagePreparer
from calibrant.errors import InputError
from calibrant.graph.signature import Port

# Written by benchmarks/image_processors.py, from transformers itself.
RECORDED = json.loads(Path(__file__).with_name("transformers_pixels.json").read_text())
VIT = {"image_processor_type": "ViTImageProcessor"}


@pytest.fixture
def preparer(tmp_path):
    def preparer(config, sides=("height", "width"), **settings):
        (tmp_path / "preprocessor_config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        options = ImageOptions(**settings)
        path = Companions(str(tmp_path / "model.onnx"), ReadOptions(image=options)).preprocessor
        return ImagePreparer(Port(name="x", dtype="float32", shape=("batch", 3, *sides)), options, path)

    return preparer


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: next(iter(case["config"].values())))
def test_the_pixels_are_those_of_transformers(preparer, case):
    prepare = preparer(case["config"]).prepare
    found = [figures(prepare(picture(number))) for number in range(len(SIZES))]
    np.testing.assert_allclose(found, case["figures"], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"size": 56, "crop_pct": 0.875}, (56, 56)),
        ({"size": {"shortest_edge": 384}, "crop_pct": 0.875}, (384, 384)),
        ({"size": 32, "image_mean": [0.5] * 3}, (32, 32)),
        ({"size": 64, "crop_size": {"height": 40, "width": 30}}, (40, 30)),
        ({"size": {"shortest_edge": 80, "longest_edge": 100}}, (64, 100)),
        ({"size": {"longest_edge": 100}}, (64, 100)),
        ({"do_resize": False, "size": 9}, (97, 151)),
    ],
)
def test_a_file_without_a_class_says_all_that_is_done(preparer, config, shape):
    assert preparer(config).prepare(picture(0)).shape == (3, *shape)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_processor_type": "DonutImageProcessor"}, "is for 'DonutImageProcessor'"),
        (VIT | {"do_thumbnail": True, "do_align_long_axis": False}, "sets 'do_thumbnail', whose"),
        (VIT | {"do_center_crop": True, "crop_size": 200}, "sets 'do_center_crop'"),
        ({"feature_extractor_type": "MobileViTFeatureExtractor", "do_flip_channels": False}, "sets 'do_flip_channels'"),
        ({"size": 32, "size_divisor": 32}, "sets 'size_divisor'"),
        ({"size": 32, "do_normalize": True}, "neither a mean nor a class"),
    ],
)
def test_what_is_not_known_is_refused_with_advice_that_works(preparer, config, message):
    with pytest.raises(InputError, match=rf"{message}.*reading\.image\.preprocessor=false"):
        preparer(config)
    pixels = preparer(config, preprocessor=False, scale=1).prepare(picture(0))
    np.testing.assert_array_equal(pixels.transpose(1, 2, 0), picture(0))


@pytest.mark.parametrize(
    "content",
    ['{"size": {"side": 3}}', '{"size": -1}', '{"size": "big"}', '{"resample": 9}', '{"image_std": [0]}', "[]", "{"],
)
def test_a_broken_file_is_named(preparer, content):
    with pytest.raises(InputError, match="preprocessor_config"):
        preparer(content)


def test_a_static_export_is_stretched_only_when_the_job_says_so(preparer):
    config = {"image_processor_type": "DPTImageProcessor", "size": 56, "keep_aspect_ratio": True}
    with pytest.raises(CellError, match=r"makes it \[56, 87\].*reading\.image\.resize=\[56, 56\]"):
        preparer(config, (56, 56)).prepare(picture(0))
    assert preparer(config, (56, 56), resize=(56, 56)).prepare(picture(0)).shape == (3, 56, 56)
