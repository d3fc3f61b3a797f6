"""Requests' sources as the inputs of an encoder graph."""

from collections.abc import Sequence

import numpy as np

from runtime.core.arrays import Array, pad_right
from runtime.core.request import Request


def encoder_inputs(requests: Sequence[Request]) -> dict[str, Array]:
    """Token ids are padded on the right. Features must all have one shape."""
    if features := [request.features.inputs for request in requests if request.features]:
        return {name: np.stack([own[name] for own in features]) for name in features[0]}
    ids, mask = pad_right([request.source for request in requests])
    return {"input_ids": ids, "attention_mask": mask}
