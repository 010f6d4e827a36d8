import onnx
from support.generative import decoder, prompts

import calibrant
from calibrant.report.page import render_report
from calibrant.store.objects import Store


def test_a_merged_decoder_is_calibrated_and_gated_by_generating(prefect, home, tmp_path):
    onnx.save(decoder(merged=True), tmp_path / "model.onnx")
    settings = {"gate.timing.seconds": 0.05}
    result = calibrant.quantize(tmp_path / "model.onnx", prompts(), precision="dynamic", home=home, settings=settings)

    assert not [note for note in result.notes if "never reached" in note]
    assert result.metrics["integer_multiply_share"] > 0.5
    assert 0 < result.metrics["output_agreement"] < result.metrics["token_agreement"] < 1
    assert min(result.metrics["prompt_rate"], result.metrics["token_rate"]) > 0
    titles = [check.message.split(":")[0] for check in result.checks if check.name in ("kl", "speed")]
    assert titles == ["logits", "generated_logits", "reading a prompt", "generating a token"]
    page = render_report(Store(home), result)
    for phase, title in (("prompt", "reading a prompt"), ("token", "generating a token")):
        assert f"{result.metrics[f'{phase}_speedup']:.2f}×</b>the speed of FP32, {title}" in page  # noqa: RUF001
