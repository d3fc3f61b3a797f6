"""The limits on a call. They are checked before anything is allocated for it."""

from typing import Annotated

from msgspec import Meta

TokenId = Annotated[int, Meta(ge=0, le=1 << 24)]

DEFAULT_INPUT_TOKENS = 4096  # for encoders without a position table
DEFAULT_NEW_TOKENS = 1024
MAX_SOURCE_TOKENS = 16_384  # an encoder's attention takes time by the square of this
MAX_INPUT_CHARACTERS = 2_000_000
MAX_TEMPLATE_SECONDS = 5
MAX_TEMPLATE_CHARACTERS = 1 << 27  # a chat may be far over the limit above, and be truncated
MAX_NEW_TOKENS = 65_536
MAX_BEAMS = 64
MAX_QUEUED_INPUTS = 500_000
MAX_THREADS = 1024
MAX_AUDIO_HOURS = 48  # of one recording

MAX_LOOKUP_MATCH = 6  # tokens that prompt lookup matches; a longer match is no surer
