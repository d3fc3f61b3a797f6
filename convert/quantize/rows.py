"""Taking a large matrix's rows in parts, or a sample of them."""

from torch import Tensor

_CHUNK = 1 << 19  # values at a time, which stay in the processor's cache


def rows_at_a_time(matrix: Tensor) -> int:
    return max(1, _CHUNK // matrix.shape[1])


def sample_rows(matrix: Tensor, most: int) -> Tensor:
    """Evenly spaced."""
    return matrix[:: -(-len(matrix) // most)]
