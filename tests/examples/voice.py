"""A made-up voice that Silero VAD takes for speech."""

import numpy as np

SECONDS = 3.0
SPEECH = 0.8, 2.0
_VOWELS = np.array([(730, 1090, 2440), (300, 2200, 3000), (570, 840, 2410), (530, 1840, 2480)])


def voice(rate):
    """The same sound at any rate: harmonics of a gliding pitch under gliding vowel formants."""
    t = np.arange(round(SECONDS * rate)) / rate
    start, end = SPEECH
    syllable = np.clip((t - start) / (end - start), 0, 1) * len(_VOWELS)
    pitch = 150 - 15 * t + 25 * np.sin(2 * np.pi * 1.7 * t)
    phase = 2 * np.pi * (150 * t - 7.5 * t**2) - 25 / 1.7 * np.cos(2 * np.pi * 1.7 * t)
    formants = [np.interp(syllable, np.arange(len(_VOWELS)) + 0.5, f) for f in _VOWELS.T]
    sound = np.zeros_like(t)
    for harmonic in range(1, 22):
        gain = sum(1 / (1 + ((harmonic * pitch - f) / 90) ** 2) for f in formants)
        sound += (gain + 0.1) / harmonic * np.sin(harmonic * phase)
    sound *= np.abs(np.sin(np.pi * syllable)) ** 0.5
    return (0.05 * sound / sound.std()).astype(np.float32)
