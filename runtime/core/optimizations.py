"""An off switch for each optimisation, so that the benchmark can measure what it gains."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Optimizations:
    draft_model: bool = True
    prompt_lookup: bool = True
    adaptive_draft_length: bool = True
    shortlist: bool = True
    int4_head: bool = True
    replicas: bool = True
    prefix_cache: bool = True
    cuda_graphs: bool = True


ALL = Optimizations()
