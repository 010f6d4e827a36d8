import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image
from support.detectors import detector, write_scenes
from support.gate import put_text

from calibrant.config.reading import ImageOptions, ReadOptions
from calibrant.data.image_probe import ImageSettings, is_worth_asking, settle_images
from calibrant.data.prepare.companions import Companions
from calibrant.data.prepare.ultralytics import with_metadata
from calibrant.errors import InputError
from calibrant.graph.signature import signature_of
from calibrant.store.graphs import get_graph, put_graph


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Mostly red, as a model that has learned colours needs them to be."""
    folder = tmp_path_factory.mktemp("scenes") / "photos"
    write_scenes(folder, 20)
    for path in folder.iterdir():
        pixels = np.asarray(Image.open(path)).max(2, keepdims=True) * np.array([1, 0, 0], np.uint8)
        Image.fromarray(pixels).save(path)
    return folder


def trained_on_red(ending, channel, **settings):
    """It finds the most where that channel is lit, and nothing in pixels that are far too bright."""
    model = ir.from_proto(detector(ending, **settings))
    weight = model.graph.initializers["w"].const_value.numpy().copy()
    weight[4:, 2 - channel] *= 0.9
    model.graph.initializers["w"].const_value = ir.tensor(weight)
    return model


def settled(store, source, photos, **image):
    source = put_graph(store, source) if isinstance(source, ir.Model) else source
    signature, options = signature_of(get_graph(store, source)), ReadOptions(image=image)
    assert is_worth_asking(signature, options.image)
    ref = settle_images(store, source=source, signature=signature, data=photos, options=options, metric="auto")
    return ImageSettings.get(store, ref).image.model_dump(exclude_defaults=True)


def test_a_detector_shows_its_range_and_its_colours(store, photos):
    found = settled(store, trained_on_red("yolox", 2, scale=255), photos)
    assert found == {"scale": 1, "channels": "bgr", "letterbox": "corner"}
    # Against what is usual for its kind of head.
    assert settled(store, trained_on_red("yolox", 0, scale=255), photos)["channels"] == "rgb"
    assert settled(store, trained_on_red("nms", 2), photos, std=1) == {"std": 1, "channels": "bgr"}
    assert settled(store, trained_on_red("v8", 2), photos, std=1, channels="rgb", resize=64)["channels"] == "rgb"


def test_what_the_model_does_not_show_is_asked_for(store, photos):
    with pytest.raises(InputError, match="does not show what range"):
        settled(store, trained_on_red("v8", 0), photos)
    with pytest.raises(InputError, match="does not show what range"):
        settled(store, trained_on_red("yolox", 2, scale=2550), photos)


@pytest.mark.parametrize(
    "down", ["MaxPool<kernel_shape=[8,8], strides=[8,8]>", "MaxPool<kernel_shape=[1,1], strides=[8,8]>"]
)
def test_a_stride_is_found_by_running_the_model(store, photos, down):
    text = "g (float[1,3,H,W] x) => (float[1,C,H,W] y) {{ small = {}(x) up = Resize(small, , scales) y = {} }}"
    scales = np.float32([1, 1, 8, 8])
    joined = put_text(store, text.format(down, "Concat<axis=1>(x, up)"), scales=scales)
    assert settled(store, joined, photos, std=1) == {"std": 1, "multiple_of": 8}
    assert settled(store, put_text(store, text.format(down, "Relu(up)"), scales=scales), photos) == {}


def test_ultralytics_metadata_stands_in_for_settings():
    def read(task, metric="auto", **image):
        model = ir.from_proto(detector("v8", task=task, stride="32", imgsz="[64, 96]", names="{0: 'a', 1: 'b'}"))
        options = ReadOptions(image=image)
        return with_metadata(options, model, Companions(None, options), metric)

    usual = {"scale": 1 / 255, "channels": "rgb"}
    assert read("detect").image == ImageOptions(resize=(64, 96), letterbox="centre", multiple_of=32, **usual)
    assert read("classify").image == ImageOptions(resize=64, crop=(64, 96), **usual)
    own = {"mean": 0.5, "channels": "bgr", "crop": 32}
    assert read("detect", **own).image == ImageOptions(multiple_of=32, **own)
    assert (read("detect").classes, read("detect", "map").classes) == (None, ("a", "b"))
    assert read("").image == ImageOptions()
