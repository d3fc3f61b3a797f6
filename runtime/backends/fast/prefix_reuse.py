"""When a batch reads from the prefix cache, and what it leaves there."""

from collections.abc import Sequence

from runtime.backends.fast.prefix_cache import (
    BLOCK_TOKENS,
    Key,
    PrefixCache,
    block_keys,
    source_key,
)
from runtime.backends.fast.rows import Row, Rows
from runtime.core.step import BatchInvariance
from runtime.core.tree import Node, path_to


class PrefixReuse:
    """Encoder-decoders reuse a whole source, and decoder-only models the start of a prompt.

    If several rows lack the same block, the first computes it and the others wait for that.
    """

    def __init__(self, rows: Rows, cache: PrefixCache, invariance: BatchInvariance) -> None:
        self._rows = rows
        self._cache = cache
        # An int8 model's decoding steps round differently from a prefill of the same tokens.
        self._keeps_outputs = invariance.is_free
        self._left_to_prefill = invariance.least_wide
        self._keys: dict[Row, list[Key]] = {}  # of each row that has yet to finish its prefill
        self._promised: dict[Key, Row] = {}  # blocks that a row is about to compute
        self._awaited: set[Row] = set()

    def restore(self, row: Row, first_asked: Node) -> bool:
        """Fill a new row from the prefix cache. False if it should wait for another row first."""
        if row.slots or row.encoded or row.encoding or row.request.features:
            return True
        source = row.request.source
        if row not in self._keys:
            tokens = [node.token for node in path_to(first_asked)[: -self._left_to_prefill]]
            self._keys[row] = [source_key(source)] if source else block_keys(tokens)
        keys = self._keys[row]
        missing = keys[self._cache.count(keys) :]
        if missing and (computing := self._promised.get(missing[0], row)) is not row:
            self._awaited.add(computing)
            return False
        if self._rows.cross_kv is not None:
            row.encoded = self._cache.load(keys, len(source), self._rows.cross_kv, row.index)
        elif len(missing) < len(keys):
            row.exact = self._cache.load(keys, BLOCK_TOKENS, self._rows.self_kv, row.index)
            row.slots.append(path_to(first_asked)[: row.exact])
        self._promised |= dict.fromkeys(missing, row)
        return True

    def store_source(self, row: Row) -> None:
        """Only if it is likely to come again: it is being scored, or another row waits for it."""
        is_wanted = row in self._awaited or row.request.target is not None
        if (keys := self._keys.get(row)) and is_wanted and self._rows.cross_kv is not None:
            self._cache.store(keys, range(row.encoded), self._rows.cross_kv, row.index)
        self._forget(row)

    def store_prompt(self, row: Row) -> None:
        """After a forward pass of its prefill."""
        if row not in self._keys or row.request.source:
            return
        done = min(row.exact, row.request.output_start)
        self._store(row, range(done))
        self._withdraw(row, self._keys[row][: done // BLOCK_TOKENS])
        if done == row.request.output_start:
            self._forget(row)

    def store_output(self, row: Row) -> None:
        """As a request leaves. A chat's next turn, or a preempted request, begins with this."""
        self._forget(row)
        if self._keeps_outputs and row.exact and self._rows.cross_kv is None:
            self._store(row, row.slots.longest_sequence(row.exact))

    def _store(self, row: Row, slots: Sequence[int]) -> None:
        if row.holds_nan:  # a mask does not hide NaN, so it spoils the tokens before it too
            return
        if keys := block_keys([row.slots.nodes[slot].token for slot in slots]):
            whole_blocks = slots[: len(keys) * BLOCK_TOKENS]
            self._cache.store(keys, whole_blocks, self._rows.self_kv, row.index)

    def _withdraw(self, row: Row, keys: Sequence[Key]) -> None:
        for key in keys:
            if self._promised.get(key) is row:
                del self._promised[key]

    def _forget(self, row: Row) -> None:
        self._withdraw(row, self._keys.pop(row, []))
        self._awaited.discard(row)
