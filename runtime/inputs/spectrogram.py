"""A recording's log-mel spectrogram, as transformers' `WhisperFeatureExtractor` computes it."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runtime.bundle.manifest import Speech
from runtime.core import limits
from runtime.core.arrays import Array
from runtime.core.errors import InputError
from runtime.inputs.audio import name_of, read_samples

DECIBELS_PER_UNIT = 40  # of a spectrogram's values

_LEAST_POWER = 1e-10
_FRAMES_AT_ONCE = 128  # which stay in the processor's cache
_DYNAMIC_RANGE = 8  # in powers of ten, below the recording's loudest value
_KEPT_IN_MEMORY = 4 << 20  # bytes; a longer recording's spectrogram goes to a temporary file


class MelTransform:
    def __init__(self, speech: Speech, filters: Array, window_frames: int) -> None:
        """`filters` is [mel bands, frequencies]."""
        self.rate, self.hop, self.n_fft = speech.sampling_rate, speech.hop_length, speech.n_fft
        self.bands, self.window_frames = len(filters), window_frames
        self._hann = np.hanning(self.n_fft + 1)[:-1]  # NumPy's FFT is slower in fp32
        # Each filter covers a few frequencies. A dense matmul would also wake the threads of
        # NumPy's BLAS, which then spin on the cores that the model needs.
        used = [np.flatnonzero(row) for row in filters]
        spans = [slice(x[0], x[-1] + 1) if len(x) else slice(0) for x in used]
        self._filters = [(span, row[span]) for span, row in zip(spans, filters, strict=True)]

    def log_mel(self, samples: Array) -> Array:
        """[frames, bands], for each whole frame in the samples."""
        frames = sliding_window_view(samples, self.n_fft)[:: self.hop]
        power = np.zeros((self.n_fft // 2 + 1, len(frames)), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            if (part := frames[start : start + _FRAMES_AT_ONCE]).any():
                spectrum = np.fft.rfft(part * self._hann)
                power[:, start : start + len(part)] = (spectrum.real**2 + spectrum.imag**2).T
        mel = np.stack([np.einsum("i,ij", weights, power[span]) for span, weights in self._filters])
        return np.asarray(np.log10(np.maximum(mel, _LEAST_POWER)).T)


class Spectrogram:
    """Every value depends on the loudest of the whole recording, so all of it is read first."""

    def __init__(self, audio: Any, transform: MelTransform) -> None:
        self._transform = transform
        self._file = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115
        self._samples, self._loudest = 0, -np.inf
        try:
            for part in self._log_mel(self._counted(audio)):
                self._loudest = max(self._loudest, part.max())
                self._file.write(part.tobytes())
        except BaseException:
            self.close()
            raise
        self.duration = self._samples / transform.rate
        self.frame_seconds = transform.hop / transform.rate
        self.window_frames = transform.window_frames
        # A short recording is padded with silence to fill one window.
        self.frames = max(self._samples // transform.hop, self.window_frames)
        self.heard_frames = min(-(-self._samples // transform.hop), self.frames)

    def read(self, start: int, end: int) -> Array:
        """Some frames, as [frames, bands]."""
        frame_bytes = self._transform.bands * np.dtype(np.float32).itemsize
        self._file.seek(start * frame_bytes)
        values = np.frombuffer(self._file.read((end - start) * frame_bytes), np.float32)
        return self._scaled(values.reshape(-1, self._transform.bands))

    def window(self, start: int, end: int, padding: float = 0) -> Array:
        """The encoder's input, [bands, window frames]. Frames from `end` on are `padding`."""
        window = np.full((self._transform.bands, self.window_frames), padding, np.float32)
        frames = self.read(start, min(end, start + self.window_frames))
        window[:, : len(frames)] = frames.T
        return window

    @property
    def silence(self) -> float:
        """The value of a band that has no sound."""
        return float(self._scaled(np.log10(np.array(_LEAST_POWER, np.float32))))

    def close(self) -> None:
        self._file.close()

    def _scaled(self, log_mel: Array) -> Array:
        return np.asarray((np.maximum(log_mel, self._loudest - _DYNAMIC_RANGE) + 4) / 4)

    def _counted(self, audio: Any) -> Iterator[Array]:
        rate = self._transform.rate
        for block in read_samples(audio, rate):
            self._samples += len(block)
            if self._samples > limits.MAX_AUDIO_HOURS * 3600 * rate:
                raise InputError(
                    f"{name_of(audio)} is over the limit of {limits.MAX_AUDIO_HOURS} hours."
                )
            yield block
        if not self._samples:
            raise InputError(f"{name_of(audio)} is empty.")

    def _log_mel(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Frames are centred on each hop, with the samples mirrored at both ends."""
        transform, margin = self._transform, self._transform.n_fft // 2
        size = transform.window_frames * transform.hop
        pending: Array = np.empty(0, np.float32)
        before = margin
        for block in blocks:
            pending = np.concatenate([pending, block])
            if len(pending) > size:
                pending = np.pad(pending, (before, 0), "reflect")
                part = transform.log_mel(pending[: -transform.n_fft])  # the end has yet to come
                pending, before = pending[len(part) * transform.hop :], 0
                yield part
        pending = np.pad(pending, (0, max(0, size - self._samples)))
        yield transform.log_mel(np.pad(pending, (before, margin), "reflect"))[:-1]
