import numpy as np
import pytest
from support.gate import Trial, normal

from calibrant.evaluate import row_sums as d
from calibrant.evaluate.accumulator import decibels
from calibrant.evaluate.waveforms import waveform_sums

TIME = np.arange(40000) / 22050


def voice(pitch=120):
    """Syllables of a gliding tone with harmonics, and silence at both ends."""
    angle = 2 * np.pi * np.cumsum(pitch * (1 + 0.2 * np.sin(5 * TIME))) / 22050
    tone = sum(np.sin(number * angle) / number for number in range(1, 60))
    return np.pad(tone * np.sin(9 * TIME) ** 2, 1500).astype(np.float32)


SOUND = voice()


def sqnr(other):
    [sums] = waveform_sums(SOUND, other)
    return decibels(sums[d.NOISE] / sums[d.SIGNAL])


@pytest.mark.parametrize(
    "other",
    [-SOUND, np.roll(SOUND, 37), np.roll(SOUND, -700), np.pad(SOUND, (999, 0)), np.delete(SOUND, range(16800, 17000))],
)
def test_a_shift_in_timing_or_length_passes(other):
    assert sqnr(other) > 25


@pytest.mark.parametrize(
    "other",
    [
        SOUND + 0.1 * SOUND.std() * normal(len(SOUND)),
        SOUND * 0.7,
        SOUND.clip(-0.5, 0.5),
        voice(pitch=130),
        SOUND[:30000],
        SOUND[:0],
        np.pad(SOUND, (0, 9000)),
        np.concatenate([3 * normal(1000), SOUND]),
        np.concatenate([SOUND, 3 * normal(1000)]),
        np.where(abs(np.arange(len(SOUND)) - 20000) < 1500, 0, SOUND),
    ],
)
def test_damage_fails(other):
    assert sqnr(other) < 20


def test_only_an_upsampled_signal_is_a_waveform_and_its_length_may_differ(store):
    def trial(times):
        text = "g (float[n, t] x) => (float[n, s] y) { y = Tile(x, times) }"
        rows = [normal(100 + row, seed=row) for row in range(16)]
        return Trial(store, text, {"x": rows}, {"times": np.array([1, times])})

    assert trial(1).layout.kind == "values"
    sound = trial(100)
    assert sound.failures(lambda output, _: output[:, :-50]) == set()
    assert "finite" in sound.failures(lambda output, _: np.pad(output, [(0, 0), (0, 1)], constant_values=np.nan))
    assert sound.failures(lambda output, _: output[:, None]) == {"shape"}


def test_a_flattened_map_of_an_image_is_no_waveform(store):
    rows = [normal(1, 20 + row, 24, seed=row) for row in range(16)]
    trial = Trial(store, "g (float[n, 1, h, w] x) => (float[n, s] y) { y = Flatten(x) }", {"x": rows}, {})
    assert "sqnr" in trial.failures(lambda output, _: -output)
