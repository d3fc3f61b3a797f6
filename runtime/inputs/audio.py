"""A caller's audio as mono samples at the model's rate. PyAV reads every format."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain, groupby
from numbers import Real
from operator import itemgetter
from typing import IO, Any

import numpy as np

from runtime.core.arrays import Array
from runtime.core.errors import InputError, TercetError, brief

Audio = str | os.PathLike[str] | IO[bytes] | bytes | Array

# The files that a folder is searched for. A file that is named outright may end in anything.
AUDIO_SUFFIXES = frozenset(
    ".3gp .aac .aif .aiff .amr .au .avi .caf .flac .m4a .m4b .m4v .mka .mkv .mov .mp2 .mp3 .mp4 "  # noqa: SIM905
    ".mpeg .mpg .mts .oga .ogg .ogv .opus .wav .webm .wma .wmv".split()
)

_BLOCK = 1 << 15  # samples at a time
_LOUDEST = 64  # samples may overshoot 1 a little, but not by this factor
_LEAST_GAP = 0.2  # seconds that a file's timestamps skip, which then count as silence
_MOST_BAD_PACKETS = 3  # in a row
# A playlist names other files and addresses, which FFmpeg would go on to open.
_NO_OTHER_SOURCES = {"protocol_whitelist": "none"}


def listed_audio(audio: Audio | Sequence[Audio]) -> tuple[list[Any], bool]:
    """The recordings as a list, and whether the caller gave just one, outside a list."""
    if isinstance(audio, list | tuple) and not (audio and isinstance(audio[0], Real)):
        return list(audio), False
    return [audio], True


def name_of(audio: Any) -> str:
    """For messages."""
    name = audio if isinstance(audio, str | os.PathLike) else getattr(audio, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "The audio"


def read_samples(audio: Any, rate: int) -> Iterator[Array]:
    """In blocks of any size."""
    is_file = isinstance(audio, str | os.PathLike | bytes) or hasattr(audio, "read")
    for block in _decoded(audio, rate) if is_file else _of_array(audio, rate):
        if not (peak := np.abs(block).max(initial=0)) <= _LOUDEST:
            raise InputError(f"{name_of(audio)} holds the sample {peak:g}. They run from -1 to 1.")
        yield block


def _of_array(audio: Any, rate: int) -> Iterator[Array]:
    samples = np.asarray(audio)
    if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        given = type(audio).__name__
        given += f" of {samples.dtype} with the shape {samples.shape}" * bool(samples.ndim)
        raise InputError(
            f"Audio is a path, a binary file, or one row of float or int16 samples at {rate} Hz, "
            f"and not this {given}. Give several recordings in a list."
        )
    scale = np.float32(2**-15 if samples.dtype == np.int16 else 1)
    for start in range(0, len(samples), _BLOCK):
        yield samples[start : start + _BLOCK].astype(np.float32) * scale


def _decoded(audio: Any, rate: int) -> Iterator[Array]:
    av, name = _pyav(), name_of(audio)
    if isinstance(audio, io.TextIOBase):
        raise InputError(f"{name} is open as text. Open it with the mode 'rb'.")
    container, position = None, 0
    try:
        with ExitStack() as stack:
            file = io.BytesIO(audio) if isinstance(audio, bytes) else audio
            if isinstance(audio, str | os.PathLike):  # FFmpeg would take some names for addresses
                file = stack.enter_context(open(os.path.expanduser(audio), "rb"))
            container = stack.enter_context(av.open(file, "r", container_options=_NO_OTHER_SOURCES))
            if not container.streams.audio:
                raise InputError(f"{name} has no audio track.")
            for block in _resampled(av, container, rate):
                position += len(block)
                yield block
            if position / rate < _least_seconds(container):
                raise InputError(f"{name} is cut short: it ends after {position / rate:.0f} s.")
    except av.FFmpegError as error:
        problem = f"is damaged after {position / rate:.0f} s" if container else "cannot be opened"
        raise InputError(f"{name} {problem}: {error.strerror}.") from error
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or brief(error)}.") from error


def _least_seconds(container: Any) -> float:
    """A little under the length that the file itself states, if it states one."""
    stream = container.streams.best("audio")
    if container.duration_estimation_method != "stream" or not stream.duration:
        return 0
    return 0.9 * float(stream.duration * stream.time_base) - 1


def _resampled(av: Any, container: Any, rate: int) -> Iterator[Array]:
    start, filled = (container.start_time or 0) / av.time_base, 0
    frames = _in_runs(_frames(av, container), start)
    for (skipped, _), run in groupby(frames, itemgetter(0)):
        while missing := min(round(skipped * rate) - filled, _BLOCK):
            filled += missing
            yield np.zeros(missing, np.float32)
        resampler = av.AudioResampler("flt", rate=rate, frame_size=_BLOCK)
        flushed = chain((frame for _, frame in run), [None])
        for frame in chain.from_iterable(map(resampler.resample, flushed)):
            # FFmpeg's own downmix would make stereo 3 dB louder than the same sound in mono.
            yield frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1)


def _frames(av: Any, container: Any) -> Iterator[Any]:
    """A few packets that hold no sound are passed over, such as the tags where MP3s were joined."""
    failures = 0
    for packet in container.demux(container.streams.best("audio")):
        try:
            yield from packet.decode()
            failures = 0
        except av.InvalidDataError:
            if (failures := failures + 1) > _MOST_BAD_PACKETS:
                raise


def _in_runs(frames: Iterator[Any], clock: float) -> Iterator[tuple[tuple[float, object], Any]]:
    """Each frame, after the seconds skipped so far and its kind. Either change starts a new run.

    A stream may change its rate or its channels, and a video's sound may start late or pause.
    """
    skipped = 0.0
    for frame in frames:
        if frame.time is not None and frame.time - clock > _LEAST_GAP:
            skipped, clock = skipped + frame.time - clock, frame.time
        clock += frame.samples / frame.sample_rate
        yield (skipped, (frame.format.name, frame.layout.name, frame.sample_rate)), frame


def _pyav() -> Any:
    try:
        import av
    except ImportError as error:
        raise TercetError("Reading audio files needs PyAV. Run `pip install av`.") from error
    return av
