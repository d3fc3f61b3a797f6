"""Turning whatever went wrong in a step into the error that a caller sees."""

import traceback

from runtime.core.errors import CallerError, DeviceError, GraphError, TercetError, brief

# ONNX Runtime and torch report it as a runtime error that only its text tells apart.
_OUT_OF_MEMORY = (
    "out of memory",
    "failed to allocate",
    "cannot allocate",
    "bad_alloc",
    "alloc_failed",
)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY)


def as_public_error(error: BaseException) -> BaseException:
    """A `TercetError`, unless the caller's own code raised it."""
    cause: BaseException | None = error
    while cause is not None:  # their frames would keep the sessions and the logits alive
        traceback.clear_frames(cause.__traceback__)
        cause = None if isinstance(cause, CallerError) else cause.__cause__
    if isinstance(error, CallerError):
        return error.raised
    public: TercetError
    if is_out_of_memory(error):
        public = DeviceError(
            "The device ran out of memory. The model is still usable: try a shorter input, "
            f"fewer beams or a lower precision. ({brief(error)})"
        )
    elif isinstance(error, TercetError):
        return error
    else:
        public = GraphError(
            f"The model failed on this input: {type(error).__name__}: {brief(error)}"
        )
    public.__cause__ = error
    return public
