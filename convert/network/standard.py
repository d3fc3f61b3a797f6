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

    def encoder(self, source: Tensor, *mask: Tensor) -> list[Tensor]:
        """Token ids come with a mask, here and in the other graphs. A spectrogram has none."""
        stack = self._architecture.encoder
        assert stack is not None
        if self._architecture.front_end:
            return [transformer.encode_audio(self._ops, stack, source)]
        return [transformer.encode(self._ops, stack, source, *mask)]

    def decoder_init(self, ids: Tensor, *inputs: Tensor) -> list[Tensor]:
        if self._architecture.encoder is None:
            return self.decoder_with_past(ids, *inputs)
        encoded, *mask = inputs
        cross = transformer.cross_cache(self._ops, self._architecture, encoded)
        source = self._source(ids, cross, *mask)
        logits, *own = self._after_source(ids, [], source)
        layers = zip(own[::2], own[1::2], cross[::2], cross[1::2], strict=True)
        alignment = [self._ops.concat(source.alignments, 1)] if source.alignments else []
        return [logits, *chain.from_iterable(layers), *alignment]

    def decoder_with_past(self, ids: Tensor, *inputs: Tensor) -> list[Tensor]:
        ops = self._ops
        if self._architecture.encoder is not None:
            masks = 0 if self._architecture.front_end else 1
            own = [cached for index, cached in enumerate(inputs[masks:]) if index % 4 < 2]
            cross = [cached for index, cached in enumerate(inputs[masks:]) if index % 4 >= 2]
            return self._after_source(ids, own, self._source(ids, cross, *inputs[:masks]))
        mask, positions, *past = inputs
        distances = distances_between(ops, positions, self._positions_in(mask))
        biases = Biases(ops, distances, causal=True, padding=padding_bias(ops, mask, ids))
        return self._decode(ids, positions, biases, past, None)

    def forward(self, first: Tensor, *inputs: Tensor) -> list[Tensor]:
        """The whole model with no cache: the logits, then the encoder's output if there is one."""
        if self._architecture.encoder is None:
            (mask,) = inputs
            return self.decoder_init(first, mask, self._positions_in(mask))[:1]
        *mask, target = inputs
        (encoded,) = self.encoder(first, *mask)
        return [self.decoder_init(target, encoded, *mask)[0], encoded]

    def _source(
        self, ids: Tensor, cross: Sequence[Tensor], mask: Tensor = None
    ) -> transformer.Source:
        bias = None if mask is None else padding_bias(self._ops, mask, ids)
        return transformer.Source(cross, bias)

    def _positions_in(self, mask: Tensor) -> Tensor:
        ops = self._ops
        return ops.multiply(ops.add(ops.running_sum(mask), -1), mask)

    def _after_source(
        self, ids: Tensor, past: Sequence[Tensor], source: transformer.Source
    ) -> list[Tensor]:
        ops = self._ops
        positions = slots = ops.indices(ids, 1)
        if past:
            positions = ops.add(positions, ops.length(past[0], 2))
            slots = ops.concat([ops.indices(past[0], 2), positions], 1)
        biases = Biases(ops, distances_between(ops, positions, slots), causal=True)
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
