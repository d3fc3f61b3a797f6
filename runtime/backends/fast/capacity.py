"""How large a batch's KV caches should be, within its share of the memory budget.

All rows of a cache have the same number of slots, and resizing a cache copies it. A batch of
several requests therefore claims twice its caches, so that it can always make them smaller.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from runtime.backends.fast.kv_cache import power_of_two
from runtime.backends.footprint import CacheSize, Footprint
from runtime.bundle.manifest import Network
from runtime.core.budget import Account, OutOfBudget
from runtime.core.request import Demand, Request

EMPTY = CacheSize(0, 0, 0)

_SLOT_ROUNDING = 32
_SOURCE_ROUNDING = 8
_FIXED_SLOTS = 128  # the least, where shapes should stay fixed
_KEPT_WHEN_IDLE = 32 << 20  # bytes of cache that are worth keeping for the next call


class Need(NamedTuple):
    """What some requests need of a batch: a row each, and the largest of their other needs."""

    rows: int = 0
    slots: int = 0
    source_slots: int = 0
    scored: int = 0
    most_slots: int = 0  # that they can ever fill

    def joined(self, other: "Need") -> "Need":
        return Need(self.rows + other.rows, *map(max, self[1:], other[1:]))

    @property
    def size(self) -> CacheSize:
        return CacheSize(self.rows, self.slots, self.source_slots)


class Capacity:
    def __init__(self, network: Network, account: Account, prefers_fixed_shapes: bool) -> None:
        self.account = account
        self.footprint = Footprint(network, account.limit)
        self.size = EMPTY
        self.workspace = self.footprint.workspace(EMPTY, 0)
        self._is_fixed = prefers_fixed_shapes
        self._has_one_source_length = network.mel_bands is not None

    def check_fits(self, request: Request, worst_case: bool) -> None:
        demand = request.demand
        least = demand.prompt + demand.least_new * (1 if demand.are_beams else demand.sequences)
        slots = _most_slots(demand) if worst_case else least
        self.account.require(self._bytes_alone(request, slots))

    def need_of(self, request: Request) -> Need:
        """A request that was preempted gets room to finish, so that it is not preempted again."""
        demand = request.demand
        slots = _most_slots(demand) if request.was_preempted else demand.prompt + demand.likely_new

        def is_too_large(count: int) -> bool:
            return self._bytes_alone(request, count) > self.account.limit

        if is_too_large(slots):
            slots = bisect_left(range(slots), True, key=is_too_large) - 1
        return Need(1, slots, demand.source, demand.scored, _most_slots(demand))

    def admit(self, running: Need, waiting: Iterable[Need]) -> int:
        """Choose a size for as many of `waiting` as fit beside `running`, and count them."""
        needs = list(accumulate(waiting, Need.joined, initial=running))[1:]
        old, available = self.size if running.rows else EMPTY, self.account.available

        def is_too_large(need: Need) -> bool:
            return self._first_fit(self._sizes(need, old), need, old, available) is None

        count = len(needs)
        if count and is_too_large(needs[-1]):
            count = bisect_left(needs, True, key=is_too_large)
        if not count:
            return 0
        need = needs[count - 1]
        return count if self._claim(self._sizes(need, old), need, old) else 0

    def grow(self, need: Need) -> None:
        """Choose a size with more slots. Doubling them keeps the copies few."""
        doubled = power_of_two(need.slots)
        enough = min(doubled, max(need.most_slots, need.slots + _SLOT_ROUNDING))
        sizes = [
            self.size._replace(slots=doubled if self._is_fixed else enough),
            self.size._replace(rows=need.rows, slots=enough),
        ]
        if not self._claim(sizes, need, self.size):
            raise OutOfBudget

    def settle(self, need: Need) -> None:
        """The caches have their new size, so the old ones no longer count."""
        self.account.claim(self._bytes(self.size, need.scored, EMPTY))

    def release(self) -> bool:
        """End the claim of a batch that has emptied, and say whether its caches may stay."""
        self.account.release()
        kept = self.account.kept_when_idle
        if self.footprint.caches(self.size) > (
            kept if self._is_fixed else min(kept, _KEPT_WHEN_IDLE)
        ):
            self.size = EMPTY
        return self.size != EMPTY

    def _sizes(self, need: Need, old: CacheSize) -> list[CacheSize]:
        """Sizes that hold `need`, from the quickest to the smallest."""
        has_room = all(have >= wanted for have, wanted in zip(old, need.size, strict=True))
        roomy = self._fixed_size(need) if self._is_fixed else self._roomy_size(need, old)
        return [roomy, *[old] * has_room, need.size]

    def _fixed_size(self, need: Need) -> CacheSize:
        least = CacheSize(1, _FIXED_SLOTS, _FIXED_SLOTS if need.source_slots else 0)
        rounded = (power_of_two(count) if count else 0 for count in need.size)
        return CacheSize(*map(max, rounded, least, self.size))

    def _roomy_size(self, need: Need, old: CacheSize) -> CacheSize:
        """Each axis keeps its size if that is near enough, which spares a copy."""

        def near(current: int, needed: int, rounding: int, most: float) -> int:
            rounded = -(-needed // rounding) * rounding
            return current if needed <= current <= most * rounded else rounded

        rows = max(old.rows, power_of_two(need.rows))
        slots = near(self.size.slots, need.slots, _SLOT_ROUNDING, 4)
        if self._has_one_source_length:  # a second row costs nothing until used, and spares a copy
            return CacheSize(max(rows, 2), slots, need.source_slots)
        if rows == 1:  # decoder-init can then write straight into the cache
            return CacheSize(1, slots, need.source_slots)
        # Cross-attention costs by the capacity, so that follows the longest source closely.
        source_slots = near(old.source_slots, need.source_slots, _SOURCE_ROUNDING, 1.25)
        return CacheSize(rows, slots, source_slots)

    def _claim(self, sizes: Sequence[CacheSize], need: Need, old: CacheSize) -> bool:
        size = self._first_fit(sizes, need, old, self.account.available)
        if size is None or not self.account.claim(self._bytes(size, need.scored, old)):
            return False
        self.size, self.workspace = size, self.footprint.workspace(size, need.scored)
        return True

    def _first_fit(
        self, sizes: Sequence[CacheSize], need: Need, old: CacheSize, available: int
    ) -> CacheSize | None:
        return next((x for x in sizes if self._bytes(x, need.scored, old) <= available), None)

    def _bytes(self, size: CacheSize, scored: int, old: CacheSize) -> int:
        """At the peak of a resize from `old`."""
        caches = self.footprint.caches(size)
        copy = max(caches if size.rows > 1 else 0, self.footprint.caches(old) if old != size else 0)
        return caches + copy + self.footprint.working_memory(size, scored)

    def _bytes_alone(self, request: Request, slots: int) -> int:
        demand = request.demand
        return self._bytes(CacheSize(1, slots, demand.source), demand.scored, EMPTY)


def _most_slots(demand: Demand) -> int:
    """A request's sequences share one row."""
    return demand.prompt + demand.sequences * demand.most_new
