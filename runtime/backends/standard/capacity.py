"""How many requests a batch of the standard layout holds, within its share of the memory budget."""

from bisect import bisect_left
from collections.abc import Sequence

from runtime.backends.footprint import CacheSize, Footprint
from runtime.bundle.manifest import Network
from runtime.core.budget import Account, OutOfBudget
from runtime.core.request import Request

_COPIES = 3  # of a KV cache in one step: the old one, its reordered rows, and the new one
_LONGEST_CHUNK = 256  # these graphs give logits for every token of a pass


class Capacity:
    def __init__(self, network: Network, account: Account) -> None:
        self.account = account
        self.was_large = False
        self._footprint = Footprint(network, account.limit)
        self._size = CacheSize(0, 0, 0)
        self.workspace = self._footprint.workspace(self._size, 0)

    def check_fits(self, request: Request, worst_case: bool) -> None:
        demand = request.demand
        new = demand.most_new if worst_case else demand.least_new
        self.account.require(self._bytes([request], demand.prompt + new))

    def admit(self, waiting: Sequence[Request]) -> int:
        """Claim memory for as many of `waiting` as fit, and count them."""

        def attempt() -> int:
            available = self.account.available
            counts = range(1, len(waiting) + 1)
            count = bisect_left(counts, True, key=lambda n: self._wanted(waiting[:n]) > available)
            return count if count and self.account.claim(self._wanted(waiting[:count])) else 0

        self._size = CacheSize(0, 0, 0)
        return self.account.admit(waiting, attempt)

    def reserve(self, requests: Sequence[Request], slots: int) -> None:
        """Before a step that takes a sequence to this length."""
        if not requests or slots <= self._size.slots:
            return
        if not self.account.claim(max(self._wanted(requests), self._bytes(requests, slots))):
            raise OutOfBudget
        self._size = size = _size(requests, slots)
        self.workspace = self._footprint.workspace(size, _scored(requests))
        pairs = len(requests) * max(size.source_slots, min(slots, _LONGEST_CHUNK)) * max(size[1:])
        self.was_large |= self._footprint.is_large(size.rows, pairs)

    def chunk(self, rows: int) -> int:
        """How many tokens each of these rows may take in one pass."""
        tokens = min(self.workspace.scored, self.workspace.tokens_per_pass(max(self._size[1:])))
        return max(1, min(tokens // rows, _LONGEST_CHUNK))

    def _wanted(self, requests: Sequence[Request]) -> int:
        """A request that was preempted gets room to finish, so that it is not preempted again."""
        slots = max(
            x.demand.prompt + (x.demand.most_new if x.was_preempted else x.demand.likely_new)
            for x in requests
        )
        size = self._bytes(requests, slots)
        return min(size, self.account.limit) if len(requests) == 1 else size

    def _bytes(self, requests: Sequence[Request], slots: int) -> int:
        size, footprint = _size(requests, slots), self._footprint
        # Each further source in a padded batch has an attention matrix of its own.
        encoders = (len(requests) - 1) * footprint.attention(size.source_slots**2)
        caches = _COPIES * footprint.caches(size)
        return caches + encoders + footprint.working_memory(size, _scored(requests))


def _size(requests: Sequence[Request], slots: int) -> CacheSize:
    rows = sum(request.demand.sequences for request in requests)
    return CacheSize(rows, slots, max(request.demand.source for request in requests))


def _scored(requests: Sequence[Request]) -> int:
    """Enough for all their sequences to step together."""
    demands = [request.demand for request in requests]
    return max(sum(x.sequences for x in demands), *(x.scored for x in demands))
