"""Greedy generation. Given another model's tokens it follows those, but on its own encoder output and its own cache."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from calibrant.arrays import Array, Feeds
from calibrant.data.batch import Batch
from calibrant.data.feed_source import FeedSource, Workload
from calibrant.data.generation.spec import DecoderCall, Generation
from calibrant.errors import InputError
from calibrant.runtime.protocol import Session

STEP_LOGITS, TOKENS = "generated_logits", "generated_tokens"
FOLLOWED = "calibrant.followed_tokens"
# A position's logits take 200 kB or more, so these many stand for a prompt.
JUDGED_POSITIONS = 32
LONG_EVERY, ROWS_IN_A_LONG_ONE = 8, 4
# All of its logits are held at once.
LONGEST_PROMPT = 1024
CACHE_NOISE = 1e-3
# The check of the cache takes this many.
FEWEST_STEPS = 2


class Generator(FeedSource):
    """Its outputs: the prompt's logits and other results, the cached steps' logits, and the tokens that were chosen."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.outputs = (generation.logits, *generation.others, STEP_LOGITS, TOKENS)

    def drive(self, session: Session) -> Session:
        def run(feeds: Feeds) -> list[Array]:
            followed = feeds.get(FOLLOWED)
            *judged, tokens = self._generate(session, feeds, followed)
            if followed is not None and (apart := np.flatnonzero((tokens != followed).any(0))).size:
                # Past its first other choice, the model's tokens answer a text that it would not have written.
                tokens = tokens[:, : apart[0] + 1]
                if self.generation.writes_text:
                    tokens = self._generate(session, feeds, None)[-1]
            return [*judged, tokens]

        return run

    def follow(self, feeds: Feeds, expected: Sequence[Array]) -> Feeds:
        return feeds | {FOLLOWED: expected[-1]}

    def unscored(self) -> FeedSource:
        return Generator(self.generation.model_copy(update={"scores_every_token": False, "writes_text": False}))

    def vary(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Puts the text of a few rows before some prompts, as error may grow with the length."""
        if not self.generation.lengthened:
            yield from batches
            return
        recent = deque[Batch](maxlen=ROWS_IN_A_LONG_ONE)
        for number, batch in enumerate(batches, 1):
            recent.append(batch)
            is_long = number % LONG_EVERY == 0 and batch.labels is None
            yield (is_long and self._joined(recent)) or batch

    def longest(self, batches: Iterator[Batch]) -> Batch | None:
        if not self.generation.lengthened:
            return None
        taken, length = [], 0
        while length < LONGEST_PROMPT and (batch := next(batches, None)):
            taken.append(batch)
            length += batch.feeds[self.generation.first.tokens].shape[1]
        return self._joined(taken, LONGEST_PROMPT)

    def _joined(self, batches: Sequence[Batch], most: float = np.inf) -> Batch | None:
        """The last one with the others' text before its own. None if there is no room for that."""
        call, last = self.generation.first, batches[-1]
        # Without a stated limit, a longer prompt might run off a table of positions.
        room = int(min((self.generation.most_positions or 0) - self.generation.new_tokens, most))
        if room <= last.feeds[call.tokens].shape[1]:
            return None
        tokens = np.concatenate([batch.feeds[call.tokens] for batch in batches], 1)[:, -room:]
        return replace(last, feeds={key: last.feeds[key] for key in call.given} | {call.tokens: tokens}, mask=None)

    def workloads(self, session: Session, batch: Batch, rows: int | None) -> list[Workload]:
        runs: list[Feeds] = []

        def recorded(feeds: Feeds) -> list[Array]:
            runs.append(feeds)
            return session(feeds)

        decoding = _Decoding(self.generation, recorded, _repeated(self._with_room(batch.feeds), rows or 1))
        prompt = decoding.prompt(None)
        decoding.step(decoding.step(prompt)[:, -1:].argmax(-1))
        read = 0 if self.generation.encoder else prompt.size
        return [
            Workload("prompt", [*runs[: bool(self.generation.encoder)], runs[-2]], read),
            Workload("token", runs[-1:], len(prompt)),
        ]

    def probes(self, feeds: Feeds) -> list[Feeds]:
        return [feeds, self._padded_pair(feeds)] if self.generation.takes_batches else [feeds]

    def _padded_pair(self, feeds: Feeds) -> Feeds:
        """One row and a shorter copy of it, padded as consumers pad: before a prompt, and after an encoder's input."""
        encoder, call = self.generation.encoder, self.generation.first
        mask = encoder.mask if encoder else call.mask
        pair = _repeated(feeds, 2)
        if mask in pair:
            hidden = pair[mask].shape[1] // 3
            pair[mask][1, slice(pair[mask].shape[1] - hidden, None) if encoder else slice(hidden)] = 0
        return pair

    def check(self, source: Session, feeds: Feeds) -> None:
        """Refuses a model whose ports are not what their names say: with a cache it must answer as it does without."""
        cached, whole = (_Decoding(self.generation, source, self._with_room(feeds)) for _ in range(2))
        prompt = cached.prompt(None)
        tokens = [prompt, cached.step(prompt)[:, -1:].argmax(-1)]
        tokens.append(cached.step(tokens[-1])[:, -1:].argmax(-1))
        actual, expected = cached.step(tokens[-1])[:, -1], whole.step(np.concatenate(tokens, 1))[:, -1]
        if not np.var(actual - expected, -1).max() <= CACHE_NOISE * np.var(expected, -1).min():
            raise InputError(
                "The FP32 model gives other logits with its cache than without, so it cannot be judged by generating. "
                "Export it with `optimum-cli export onnx`, or give --data of recorded feeds, caches included."
            )

    def _with_room(self, feeds: Feeds) -> Feeds:
        """These feeds, or only the end of a prompt that leaves no positions to generate in."""
        call, most = self.generation.first, self.generation.most_positions
        if self.generation.encoder or not most or feeds[call.tokens].shape[1] + FEWEST_STEPS <= most:
            return feeds
        kept = max(most - max(self.generation.new_tokens, FEWEST_STEPS), most // 2)
        return feeds | {name: feeds[name][:, -kept:] for name in feeds.keys() & {call.tokens, call.mask or ""}}

    def _generate(self, session: Session, feeds: Feeds, followed: Array | None) -> list[Array]:
        settings = self.generation
        decoding = _Decoding(settings, session, feeds)
        prompt = decoding.prompt(followed)
        logits = decoding.step(prompt)
        # Where a row is padded, nothing is asked of its logits.
        real = np.flatnonzero(decoding.mask[:, -logits.shape[1] :].all(0))
        if not settings.scores_every_token and len(real) > JUDGED_POSITIONS:
            real = real[np.linspace(0, len(real) - 1, JUDGED_POSITIONS).astype(np.intp)]
        read = [each[:, real] if each.shape[:2] == logits.shape[:2] else each for each in (logits, *decoding.others)]
        if (shorter := self._with_room(feeds)) is not feeds:
            decoding = _Decoding(settings, session, shorter)
            logits = decoding.step(prompt := decoding.prompt(followed))
        steps = list[Array]()
        chosen = [*decoding.own_start.T, _best(logits, settings.suppressed + settings.suppressed_first)]
        room = min(settings.new_tokens, (settings.most_positions or np.inf) - prompt.shape[1])
        ended = np.zeros(len(prompt), bool)
        while len(steps) < room and (followed is None or len(chosen) < followed.shape[1]):
            token = chosen[-1] if followed is None else followed[:, len(chosen) - 1]
            ended |= np.isin(token, settings.ends)
            if steps and ended.all():
                break
            steps.append(decoding.step(token[:, None]))
            chosen.append(_best(steps[-1], settings.suppressed))
        return [*read, np.concatenate([logits[:, :0], *steps], 1), np.stack(chosen, 1)]


class _Decoding:
    """One batch on its way through a decoder."""

    def __init__(self, generation: Generation, session: Session, feeds: Feeds) -> None:
        self._generation, self._session, self._feeds = generation, session, feeds
        self._cache: dict[str, Array] = {}
        self.others: list[Array] = []
        """Of the latest step."""
        self._encoded = self._encoded_mask = None
        if encoder := generation.encoder:
            self._encoded = session({name: feed for name, feed in feeds.items() if name != FOLLOWED})[0]
            unmasked = np.ones(self._encoded.shape[:2], np.int64)
            self._encoded_mask = feeds[encoder.mask] if encoder.mask else unmasked
        rows = len(feeds[generation.first.tokens] if self._encoded is None else self._encoded)
        self.mask = self.own_start = self._tokens = np.zeros((rows, 0), np.int64)

    def prompt(self, followed: Array | None) -> Array:
        """The tokens of the first call. After an encoder, the model may have to choose some."""
        call = self._generation.first
        if self._encoded is None:
            return self._feeds[call.tokens]
        prompt = self.own_start
        for place, allowed in enumerate(map(np.array, self._generation.start)):
            own = np.full(len(prompt), allowed[0])
            if len(allowed) > 1:
                own = allowed[self._run(call, prompt, np.ones_like(prompt))[call.logits][:, -1, allowed].argmax(-1)]
            self.own_start = np.column_stack([self.own_start, own])
            prompt = np.column_stack([prompt, own if followed is None else followed[:, place]])
        return prompt

    def step(self, tokens: Array) -> Array:
        call, mask = self._generation.later if self.mask.size else self._generation.first, np.ones_like(tokens)
        if not self.mask.size and (given := self._feeds.get(call.mask or "")) is not None and self._encoded is None:
            mask[:, : given.shape[1]] = given
        self.mask = np.concatenate([self.mask, mask], 1)
        self._tokens = np.concatenate([self._tokens, tokens], 1)
        is_cached = bool(self._generation.later.pasts)
        outputs = self._run(call, tokens if is_cached else self._tokens, self.mask)
        self.others = [outputs[place] for place in call.others]
        if not is_cached:
            return outputs[call.logits][:, -tokens.shape[1] :]
        for cache in call.caches:
            # A merged decoder's cached branch gives empty tensors for the encoder's keys and values, which stay.
            if cache.present is not None and outputs[cache.present].size:
                self._cache[cache.key] = outputs[cache.present]
        return outputs[call.logits]

    def _run(self, call: DecoderCall, tokens: Array, mask: Array) -> list[Array]:
        count = tokens.shape[1]
        feeds = {
            call.tokens: tokens,
            call.mask: mask,
            call.positions: np.maximum(mask.cumsum(1) - 1, 0)[:, -count:],
            call.cache_positions: np.arange(mask.shape[1])[-count:],
            call.token_types: np.zeros_like(tokens),
            call.switch: np.array([bool(self._cache)]),
            call.encoded: self._encoded,
            call.encoded_mask: self._encoded_mask,
        } | {name: self._feeds[name] for name in call.given}
        for cache in call.caches:
            if cache.past:
                empty = np.zeros((len(tokens), *cache.empty[1:]) if cache.empty[0] == 1 else cache.empty)
                feeds[cache.past] = self._cache.get(cache.key, empty)
        return self._session({name: np.asarray(feed, call.types[name]) for name, feed in feeds.items() if name})


def _repeated(feeds: Feeds, rows: int) -> Feeds:
    return {name: np.repeat(feed, rows, 0) if feed.ndim else feed for name, feed in feeds.items()}


def _best(logits: Array, suppressed: tuple[int, ...]) -> Array:
    last = logits[:, -1].copy()
    last[:, [token for token in suppressed if token < last.shape[1]]] = -np.inf
    best: Array = last.argmax(-1)
    return best
