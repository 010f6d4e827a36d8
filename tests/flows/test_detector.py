import onnx
from support.detectors import detector, write_scenes
from support.flow import write_tiny_job

from calibrant.config.loading import load_job
from calibrant.flows.launch import launch


def test_a_detector_is_quantized_from_photos_and_scored_on_labelled_ones(tmp_path, home, prefect):
    settings = {"gate.metric": "map", "reading.image.channels": "rgb"}
    job = write_tiny_job(tmp_path, home=home, data="photos", eval="labelled", **settings)
    onnx.save(detector("yolox", scale=255), tmp_path / "model.onnx")
    write_scenes(tmp_path / "photos", 48)
    write_scenes(tmp_path / "labelled", 20, seed=1, labelled=True)
    (outcome,) = launch(load_job(job)).outcomes
    assert outcome.metrics["detection_agreement"] > 0.98
    assert outcome.metrics["metric_int8"] > 0.75
    assert sum("pixels from 0 to 255" in note for note in outcome.notes) == 1
    assert [step.name for step in outcome.steps].count("image-settings") == 1
