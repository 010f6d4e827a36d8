"""Finds how a model generates, from its ports and its settings. `Generator.check` tries the result."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from calibrant.config.metrics import CUSTOM, MetricSpec
from calibrant.data.dataset import Dataset
from calibrant.data.formats.table import plain_name
from calibrant.data.generation.spec import (
    STEPS_AFTER_A_PROMPT,
    STEPS_AFTER_AN_ENCODER,
    STEPS_FOR_TEXT,
    Cache,
    DecoderCall,
    EncoderCall,
    Generation,
    own_name,
)
from calibrant.data.input_names import CACHE_SWITCH, MASKS, POSITIONS, TOKEN_IDS
from calibrant.errors import InputError
from calibrant.graph.parts import Part
from calibrant.graph.signature import Port, Signature

# No hidden state is wider, so an output that is has a score for each word.
WIDEST_STATE = 16384
PAST = re.compile(r"past(?:_key_values?)?[._]?(.*)", re.IGNORECASE | re.DOTALL)
PRESENT = re.compile(r"(?:present|new|past)(?:_key_values?)?[._]?(.*?)(?:_out(?:put)?)?", re.IGNORECASE | re.DOTALL)
ROLES = {
    "tokens": (*TOKEN_IDS, "decoder_input_ids"),
    "mask": (*MASKS, "decoder_attention_mask"),
    "positions": POSITIONS,
    "cache_positions": ("cache_position",),
    "token_types": ("token_type_ids",),
    "switch": (CACHE_SWITCH,),
}
FROM_THE_ENCODER = {"encoded": ("encoder_hidden_states",), "encoded_mask": ("encoder_attention_mask",)}


def empty_cache(port: Port, name: str | None = None) -> tuple[int, ...] | None:
    """The shape of a key-value cache with no past, for one row: of its free axes, the last counts tokens."""
    shape = port.shape or ()
    free = [at for at, axis in enumerate(shape) if not isinstance(axis, int)]
    if not PAST.fullmatch(name or port.name) or len(shape) < 3 or len(free) not in (1, 2) or free == [0]:
        return None
    return tuple(axis if isinstance(axis, int) else int(at != free[-1]) for at, axis in enumerate(shape))


def generates(signature: Signature, dataset: Dataset) -> bool:
    """Not where the data holds recorded feeds with their caches, which are then run as they are."""
    caches = [port.name for port in signature.inputs if empty_cache(port)]
    if signature.parts or not (caches and dataset.token_ids):
        return bool(signature.parts)
    return any(map(_scores_words, signature.outputs)) and not dataset.has_values(caches)


def _scores_words(port: Port) -> bool:
    """At each position: a classifier that is built on a decoder has logits too, and perhaps its caches."""
    shape = (None,) * 3 if port.shape is None else port.shape
    return len(shape) == 3 and ("logit" in port.name.lower() or (isinstance(shape[2], int) and shape[2] > WIDEST_STATE))


def find_generation(
    signature: Signature, settings: Mapping[str, Any], metric: MetricSpec, new_tokens: int | None
) -> Generation:
    """`settings` are those of `config.json` and `generation_config.json`."""
    names = (tuple(port.name for port in side) for side in (signature.inputs, signature.outputs))
    parts = signature.parts or [Part(file="The model", prefix="", inputs=next(names), outputs=next(names), metadata={})]
    has_encoder = any(f"{part.prefix}encoder_hidden_states" in part.inputs for part in parts[1:])
    decoders = [
        _decoder(signature, part, ROLES | FROM_THE_ENCODER if has_encoder else ROLES) for part in parts[has_encoder:]
    ]
    encoder = None
    if has_encoder:
        mask = next((name for name in parts[0].inputs if name in ROLES["mask"]), None)
        encoder = EncoderCall(mask=mask)
    first, later = (pick(decoders, key=lambda call: len(call.pasts)) for pick in (min, max))
    text = metric.labels == "text"
    usual = STEPS_FOR_TEXT if text else STEPS_AFTER_AN_ENCODER if encoder else STEPS_AFTER_A_PROMPT
    limits = (settings.get(key) for key in ("max_target_positions", "max_position_embeddings", "n_positions"))
    return Generation(
        encoder=encoder,
        first=first,
        later=later,
        logits=own_name(signature.outputs[first.logits].name),
        others=tuple(own_name(signature.outputs[place].name) for place in first.others),
        start=_start(settings) if encoder else (),
        ends=_ids(settings.get("eos_token_id")),
        suppressed=_ids(settings.get("suppress_tokens")),
        suppressed_first=_ids(settings.get("begin_suppress_tokens")),
        new_tokens=new_tokens or usual,
        most_positions=next((limit for limit in limits if isinstance(limit, int) and limit > 0), None),
        scores_every_token=metric.running_text or metric is CUSTOM or metric.labels == "token classes",
        writes_text=text,
    )


def _decoder(signature: Signature, part: Part, names_by_role: Mapping[str, Sequence[str]]) -> DecoderCall:
    inputs = {port.name.removeprefix(part.prefix): port for port in signature.inputs if port.name in part.inputs}
    outputs = {
        port.name.removeprefix(part.prefix): place
        for place, port in enumerate(signature.outputs)
        if port.name in part.outputs
    }
    roles = {
        role: next((port.name for name, port in inputs.items() if plain_name(name) in names), None)
        for role, names in names_by_role.items()
    }
    scores = [place for place in outputs.values() if _scores_words(signature.outputs[place])]
    logits = outputs.get("logits", next(iter(scores or outputs.values())))
    caches = _caches(inputs, {name: place for name, place in outputs.items() if place != logits})
    known = {*roles.values(), *(cache.past for cache in caches)}
    given = [port.name for port in inputs.values() if port.name not in known]
    # Data is fed to the first part alone.
    if (given and part.prefix) or not roles["tokens"]:
        cause = f"its input {given[0]!r} has no known part in that" if roles["tokens"] else "it has no input_ids"
        raise InputError(
            f"{part.file} is judged by generating, but {cause}. "
            "Export it with `optimum-cli export onnx`, or give one file with --data of recorded feeds, caches included."
        )
    types = {port.name: port.dtype for port in inputs.values()}
    # Some decoders hand back the encoder's output.
    followed = {logits, outputs.get("encoder_last_hidden_state"), *(cache.present for cache in caches)}
    others = [place for place in outputs.values() if place not in followed]
    ports = {"caches": caches, "given": given, "types": types, "logits": logits, "others": others}
    return DecoderCall.model_validate(roles | ports)


def _caches(inputs: Mapping[str, Port], outputs: Mapping[str, int]) -> list[Cache]:
    """Paired by what follows `past` and `present` in their names, or else by their order."""
    pasts = {
        PAST.sub(r"\1", name): (port.name, shape) for name, port in inputs.items() if (shape := empty_cache(port, name))
    }
    presents = {found[1]: place for name, place in outputs.items() if (found := PRESENT.fullmatch(name))}
    if pasts and pasts.keys().isdisjoint(presents):
        presents = dict(zip(pasts, outputs.values(), strict=False))
    return [
        Cache(key=key, past=name, present=presents.get(key), empty=shape)
        for key in pasts | presents
        for name, shape in [pasts.get(key, (None, ()))]
    ]


def _start(settings: Mapping[str, Any]) -> tuple[tuple[int, ...], ...]:
    """Whisper chooses its language, and is then told to transcribe without timestamps."""
    first = _ids(settings.get("decoder_start_token_id")) or _ids(settings.get("bos_token_id"))
    if not first:
        raise InputError("config.json names no decoder_start_token_id, so the decoder cannot be started. Add it.")
    forced = {place: _ids(token) for place, token in settings.get("forced_decoder_ids") or ()}
    if token := _ids(settings.get("forced_bos_token_id")):
        forced[1] = token
    if languages := _ids(list((settings.get("lang_to_id") or {}).values())):
        forced[1] = forced.get(1) or languages
        forced[2] = forced.get(2) or _ids((settings.get("task_to_id") or {}).get("transcribe"))
    start = [first, *filter(None, (forced[place] for place in sorted(forced)))]
    plain = _ids(settings.get("no_timestamps_token_id"))
    return tuple(start if not plain or plain in start else [*start, plain])


def _ids(given: object) -> tuple[int, ...]:
    listed: Sequence[object] = given if isinstance(given, list) else [given]
    return tuple(each for each in listed if isinstance(each, int) and each >= 0)
