"""A folder as Optimum exports an encoder and a merged decoder, with the two files that it was merged from."""

import json

import onnx
from support.generative import CONSTANTS, PASTS, WEIGHTS, WIDTH, _layer, _outputs
from support.graphs import model_of

STATES = f"float[batch, read, {WIDTH}]"
INPUTS = f"int64[batch, n] input_ids, {STATES} encoder_hidden_states"


def _decoding(end, *, past):
    summary = f"summary{end} = ReduceMean <axes = [1]> (encoder_hidden_states)"
    return summary + _layer(end, past=past, positions="zero", mask=None, context=f", summary{end}")


def write_seq2seq(folder):
    texts = {
        "encoder_model": f"""g (int64[batch, read] input_ids) => ({STATES} last_hidden_state)
            {{ words = Gather(table, input_ids) last_hidden_state = MatMul(words, wq) }}""",
        "decoder_model": f"g ({INPUTS}) => ({_outputs()}) {{ {_decoding('', past=False)} }}",
        "decoder_with_past_model": f"g ({PASTS}, {INPUTS}) => ({_outputs()}) {{ {_decoding('', past=True)} }}",
        "decoder_model_merged": f"""g ({INPUTS}, {PASTS}, bool[1] use_cache_branch) => ({_outputs()}) {{
            logits, "present.0.key", "present.0.value" = If(use_cache_branch) <
                then_branch = cached () => ({_outputs("_cached")}) {{ {_decoding("_cached", past=True)} }},
                else_branch = first () => ({_outputs("_first")}) {{ {_decoding("_first", past=False)} }} > }}""",
    }
    folder.mkdir(parents=True)
    for name, text in texts.items():
        onnx.save(model_of(text, **CONSTANTS, **WEIGHTS), folder / f"{name}.onnx")
    (folder / "config.json").write_text(json.dumps({"is_encoder_decoder": True, "decoder_start_token_id": 0}))
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
