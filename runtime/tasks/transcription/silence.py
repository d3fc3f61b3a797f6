"""Telling from the sound alone that a window holds no speech.

The model's own no-speech rule is not enough: Whisper is sure that plain silence says "you".
"""

import numpy as np

from runtime.inputs.spectrogram import DECIBELS_PER_UNIT, Spectrogram

_SYLLABLE_SECONDS = 0.1
_BAND_GROUPS = 8
_LEAST_STEADY_SECONDS = 1  # a shorter sound may be a single vowel
_LEAST_RISE = 5 / DECIBELS_PER_UNIT  # steady noise stays under this, and audible speech far above


def is_steady(spectrogram: Spectrogram, frames: range) -> bool:
    """Whether no range of pitch ever rises above its usual level, as it does in each syllable."""
    heard = spectrogram.read(
        frames.start, max(frames.start, min(frames.stop, spectrogram.heard_frames))
    )
    if len(heard) * spectrogram.frame_seconds < _LEAST_STEADY_SECONDS:
        return bool((heard == spectrogram.silence).all())
    syllables = round(len(heard) * spectrogram.frame_seconds / _SYLLABLE_SECONDS)
    groups = np.stack([x.mean(axis=1) for x in np.array_split(heard, _BAND_GROUPS, axis=1)], 1)
    levels = np.stack([x.mean(axis=0) for x in np.array_split(groups, syllables)])
    return bool((levels.max(axis=0) - np.median(levels, axis=0)).max() < _LEAST_RISE)
