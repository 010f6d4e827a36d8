import json

import pytest

from calibrant.errors import InputError
from calibrant.modelio.folder_files import DECODER, ENCODER, MERGED, WITH_PAST, FolderFiles


def among(names):
    return FolderFiles.among(names.split(), "source", exported_from="owner/repo")


@pytest.mark.parametrize(
    ("names", "models", "branches"),
    [
        ("model.onnx model_quantized.onnx model.int8.onnx model-q4.onnx onnx/model.onnx", "model.onnx", ""),
        ("onnx/model.onnx onnx/model_O2.onnx onnx/model_qint8_avx512.onnx", "onnx/model.onnx", ""),
        ("0_Transformer/onnx/model.onnx", "0_Transformer/onnx/model.onnx", ""),
        ("yolo.v8.onnx ._yolo.v8.onnx", "yolo.v8.onnx", ""),
        ("onnx/model.onnx int8/model.onnx int8/calibrant.json", "onnx/model.onnx", ""),
        (f"model.onnx {MERGED} {DECODER}", "model.onnx", ""),
        (f"{MERGED} {DECODER} {WITH_PAST} {ENCODER}", f"{ENCODER} {MERGED}", f"{DECODER} {WITH_PAST}"),
        (f"{MERGED} decoder_model_merged_q4.onnx {ENCODER} encoder_model_fp16.onnx", f"{ENCODER} {MERGED}", ""),
        (f"{WITH_PAST} {DECODER} {ENCODER}", f"{ENCODER} {DECODER} {WITH_PAST}", ""),
        (f"{WITH_PAST} {DECODER}", f"{DECODER} {WITH_PAST}", ""),
    ],
)
def test_the_files_that_make_the_model(names, models, branches):
    found = among(names)
    assert (list(found.models), list(found.branches)) == (models.split(), branches.split())


@pytest.mark.parametrize(
    "names",
    [
        "onnx/model.onnx onnx/text_model.onnx onnx/vision_model.onnx",
        "unet/model.onnx vae_decoder/model.onnx",
        f"{ENCODER} {WITH_PAST}",
        f"{MERGED} embed_tokens.onnx vision_encoder.onnx",
    ],
)
def test_other_sets_of_models_are_refused(names):
    with pytest.raises(InputError, match=r"Name one file at a time, such as source/\S+\.onnx"):
        among(names)


def test_configs_and_the_tokenizer_are_taken_but_no_weights_samples_or_secrets():
    taken = """1_Pooling/config.json 2_Dense/model.safetensors README.md chat_template.jinja config.json merges.txt
        modules.json onnx/config.json sentence_bert_config.json special_tokens_map.json spiece.model tokenizer.json"""
    left = ".env api_tokens.json data/config.json model.safetensors quantize_config.json texts.txt train.json"
    found = among(f"{taken} {left} onnx/model.onnx onnx/model.onnx_data onnx/model_q4.onnx onnx/model_q4.onnx_data")
    assert sorted(found.companions) == taken.split()
    assert found.notes == (
        "Passed over, and not in the result: onnx/model_q4.onnx, api_tokens.json, data, model.safetensors, "
        "quantize_config.json, texts.txt, train.json.",
    )


@pytest.mark.parametrize(
    ("config", "task"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "text-generation-with-past"),
        ({"architectures": ["T5ForConditionalGeneration"]}, "text2text-generation-with-past"),
        ({"is_encoder_decoder": True, "num_mel_bins": 80}, "automatic-speech-recognition-with-past"),
        ({"architectures": ["BertModel"]}, "feature-extraction"),
        ([], "feature-extraction"),
    ],
)
def test_a_folder_without_onnx_gets_the_command_that_exports_it(tmp_path, config, task):
    (folder := tmp_path / "my model").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"`optimum-cli export onnx --model '{folder}' --task {task} 'my model-onnx'`"):
        FolderFiles.at(folder)


def test_a_folder_that_holds_no_model_gets_no_command_to_export_it(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=r"no ONNX file\. Name the model's file"):
        FolderFiles.at(tmp_path)
