"""The bundle's decoding defaults against those that transformers loaded for itself.

Short generations cannot check these: a wrong end token or length limit seldom shows in them.
"""

from collections.abc import Mapping
from typing import Any

from convert.parity.report import Check
from runtime.core.options import OPTION_NAMES, UNSUPPORTED


def compare_defaults(theirs: Any, ours: Mapping[str, Any]) -> Check:
    """`theirs` is the eager model's `GenerationConfig`."""
    known = type(theirs)().to_dict()
    names = [name for name in (*OPTION_NAMES, *UNSUPPORTED) if name in known]
    wanted = {name: getattr(theirs, name) for name in names}
    if wanted["decoder_start_token_id"] is None and "decoder_start_token_id" in ours:
        wanted["decoder_start_token_id"] = theirs.bos_token_id  # as `generate` would have it
    # A bundle need not record an unsupported option that is off, or has no effect.
    differing = [x for x in names if ours.get(x) != wanted[x] and (x in ours or x in OPTION_NAMES)]
    if not differing:
        return Check("generation", "decoding defaults", f"{len(ours)} identical")
    name = differing[0]
    failure = f"The default {name} is {ours.get(name)!r}, and eager mode's is {wanted[name]!r}."
    return Check("generation", "decoding defaults", "differ", failure)
