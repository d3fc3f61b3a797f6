"""The three graphs of the standard layout, whose cache grows by concatenation."""

from collections.abc import Sequence
from itertools import chain

from convert.network import transformer
from convert.network.architecture import Architecture, Attention
from convert.network.biases import Biases, distances_between, padding_bias
from convert.network.ops import Ops, Tensor


class StandardGraphs:
    """Each graph takes and returns tensors in the order of `runtime.bundle.ports`."""

    def __init__(self, ops: Ops, architecture: Architecture) -> None:
        self._ops = ops
        self._architecture = architecture

    def encoder(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        assert self._architecture.encoder is not None
        return [transformer.encode(self._ops, self._architecture.encoder, ids, mask)]

    def decoder_init(self, ids: Tensor, *inputs: Tensor) -> list[Tensor]:
        if self._architecture.encoder is None:
            return self.decoder_with_past(ids, *inputs)
        encoded, source_mask = inputs
        cross = transformer.cross_cache(self._ops, self._architecture, encoded)
        logits, *own = self._after_source(ids, source_mask, [], cross)
        layers = zip(own[::2], own[1::2], cross[::2], cross[1::2], strict=True)
        return [logits, *chain.from_iterable(layers)]

    def decoder_with_past(self, ids: Tensor, mask: Tensor, *inputs: Tensor) -> list[Tensor]:
        ops = self._ops
        if self._architecture.encoder is not None:
            own = [cached for index, cached in enumerate(inputs) if index % 4 < 2]
            cross = [cached for index, cached in enumerate(inputs) if index % 4 >= 2]
            return self._after_source(ids, mask, own, cross)
        positions, *past = inputs
        distances = distances_between(ops, positions, self._positions_in(mask))
        biases = Biases(ops, distances, causal=True, padding=padding_bias(ops, mask, ids))
        return self._decode(ids, positions, biases, past, None)

    def forward(self, ids: Tensor, mask: Tensor, *target: Tensor) -> list[Tensor]:
        """The whole model with no cache: the logits, then the encoder's output if there is one."""
        if self._architecture.encoder is None:
            return self.decoder_init(ids, mask, self._positions_in(mask))[:1]
        (encoded,) = self.encoder(ids, mask)
        return [self.decoder_init(target[0], encoded, mask)[0], encoded]

    def _positions_in(self, mask: Tensor) -> Tensor:
        ops = self._ops
        return ops.multiply(ops.add(ops.running_sum(mask), -1), mask)

    def _after_source(
        self, ids: Tensor, source_mask: Tensor, past: Sequence[Tensor], cross: Sequence[Tensor]
    ) -> list[Tensor]:
        ops = self._ops
        positions = slots = ops.indices(ids, 1)
        if past:
            positions = ops.add(positions, ops.length(past[0], 2))
            slots = ops.concat([ops.indices(past[0], 2), positions], 1)
        biases = Biases(ops, distances_between(ops, positions, slots), causal=True)
        source = transformer.Source(cross, padding_bias(ops, source_mask, ids))
        return self._decode(ids, positions, biases, past, source)

    def _decode(
        self,
        ids: Tensor,
        positions: Tensor,
        biases: Biases,
        past: Sequence[Tensor],
        source: transformer.Source | None,
    ) -> list[Tensor]:
        ops, architecture = self._ops, self._architecture
        present: list[Tensor] = []

        def attend(
            _: int, attention: Attention, query: Tensor, key: Tensor, value: Tensor
        ) -> Tensor:
            for part in (key, value):
                cached = transformer.by_head(ops, part, attention)
                present.append(ops.concat([past[len(present)], cached], 2) if past else cached)
            return ops.attend(query, present[-2], present[-1], biases.of(attention), attention)

        hidden = transformer.run_stack(ops, architecture.decoder, ids, positions, attend, source)
        return [transformer.logits_of(ops, architecture, hidden), *present]
