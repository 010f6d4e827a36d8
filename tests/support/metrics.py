"""A small classifier and a small language model to score."""

import numpy as np
from support.gate import Trial, normal

DENSE = "g (float[N,8] x) => (float[N,C] y) { y = MatMul(x, w) }"
TOKENS = "g (int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,S,30] y) { y = Gather(w, input_ids) }"
X, W = normal(200, 8), normal(8, 5, seed=1)
BLURRED = W + 0.6 * normal(8, 5, seed=2)
LABELS = (X @ W + normal(200, 5, seed=3)).argmax(1)
MASK = np.arange(8) < 2 + np.arange(40)[:, None] % 7
IDS = np.random.default_rng(0).integers(1, 30, (40, 8)) * MASK
SENTENCES = {"input_ids": IDS, "attention_mask": MASK.astype(np.int64)}


def classifier(store, **settings):
    return Trial(store, DENSE, {"x": X, "label": LABELS}, {"w": W}, **settings)
