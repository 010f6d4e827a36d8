"""The command that exports a Transformers model to ONNX, for a user who named one that is not."""

import json
import shlex
from contextlib import suppress
from pathlib import Path

# By the end of the architecture's name.
TASKS = {
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "MTModel": "text2text-generation-with-past",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
}


def export_advice(model: str | Path) -> str:
    """`model` is a repository's name, of which Optimum can tell the task, or a folder, of which it cannot."""
    out = f"{Path(model).name}-onnx"
    task = ["--task", _task(model)] if isinstance(model, Path) else []
    command = shlex.join(["optimum-cli", "export", "onnx", "--model", str(model), *task, out])
    # Optimum's requirements conflict with ours, and most of its exports fail on Python 3.14.
    return (
        f"Export it with `{command}`, and then name {out}. That command comes from "
        "`pip install 'optimum-onnx[onnxruntime]'`, in an environment of its own with Python 3.13. "
        'For sentence-transformers, save `SentenceTransformer(NAME, backend="onnx")` with `save_pretrained` instead.'
    )


def _task(folder: Path) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, StopIteration):
        config = json.loads((folder / "config.json").read_bytes())
        if config.get("is_encoder_decoder") and {"num_mel_bins", "input_feat_per_channel"} & config.keys():
            return "automatic-speech-recognition-with-past"
        if not (folder / "modules.json").exists():
            return next(task for end, task in TASKS.items() if config["architectures"][0].endswith(end))
    return "feature-extraction"
