"""A transcript as the text of a file."""

import html
import re
from pathlib import Path
from typing import Literal, cast, get_args

import msgspec

from runtime.core.errors import TercetError
from runtime.tasks.transcription.transcript import Segment, Transcript

OutputFormat = Literal["txt", "srt", "vtt", "json"]

# SRT has no escapes. An invisible word joiner after these keeps them from being read as markup.
_MARKUP = re.compile(r"[\\{<]|--(?=>)")
_WORD_JOINER = "\u2060"


def format_of(path: Path) -> OutputFormat | None:
    suffix = path.suffix.lower().removeprefix(".")
    return cast(OutputFormat, suffix) if suffix in get_args(OutputFormat) else None


def render(transcript: Transcript, format: OutputFormat, name: str) -> str:
    """`name` is the recording's."""
    if format == "json":
        readable = name.encode(errors="replace").decode()  # a file's name need not be Unicode
        return msgspec.json.encode({"file": readable} | vars(transcript)).decode() + "\n"
    return lines(transcript.segments) if format == "txt" else _subtitles(transcript, format)


def lines(segments: list[Segment]) -> str:
    return "".join(f"{x.text}\n" for x in segments if x.text)


def require_subtitles() -> None:
    try:
        import pysubs2  # noqa: F401
    except ImportError as error:
        raise TercetError("Writing subtitles needs pysubs2. Run `pip install pysubs2`.") from error


def _subtitles(transcript: Transcript, format: OutputFormat) -> str:
    import pysubs2

    file = pysubs2.SSAFile()
    for segment in (x for x in transcript.segments if x.text):
        text = " ".join(segment.text.split())
        text = html.escape(text, quote=False) if format == "vtt" else text
        start, end = (round(1000 * x) for x in (segment.start, segment.end))
        file.append(pysubs2.SSAEvent(start, end, _MARKUP.sub(rf"\g<0>{_WORD_JOINER}", text)))
    return file.to_string(format, keep_ssa_tags=True)
