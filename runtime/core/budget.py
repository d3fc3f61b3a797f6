"""The memory that one model may use for KV caches, logits and attention: `cache_bytes`."""

import threading
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from runtime.core.errors import InputError
from runtime.core.request import Request

_UNLIMITED = 1 << 62


class OutOfBudget(Exception):
    """A KV cache cannot grow. Nothing was computed, so the step can be tried again."""


class MemoryBudget:
    """Shared by all of a model's batches: its own, its replicas', and those of ensembles."""

    def __init__(self, size: int) -> None:
        self.size = size
        # The rest is for the small caches that idle batches keep.
        self.usable = size - size // 16
        self.on_claim: Callable[[int], None] = lambda unclaimed: None
        self._lock = threading.Lock()
        self._claims: WeakKeyDictionary[Account, int] = WeakKeyDictionary()
        self._waiting: WeakKeyDictionary[Account, float] = WeakKeyDictionary()  # since when

    def open(self, share: float | None) -> "Account":
        """An account that may claim this share. With None, it is outside the budget."""
        if share is None:
            return Account(MemoryBudget(_UNLIMITED), 1)
        return Account(self, share)

    def available_to(self, account: "Account") -> int:
        with self._lock:
            return self._available_to(account)

    def claim(self, account: "Account", size: int) -> bool:
        """Replace an account's claim, if the new one fits beside the others."""
        with self._lock:
            unclaimed = self._available_to(account) - size
            if unclaimed < 0:
                return False
            self._claims[account] = size
            self.on_claim(unclaimed)
            return True

    def set_waiting(self, account: "Account", since: float | None) -> None:
        with self._lock:
            if since is None:
                self._waiting.pop(account, None)
            else:
                self._waiting[account] = since

    def is_next(self, since: float | None) -> bool:
        """While a batch waits for memory, later ones admit nothing, so that it cannot starve."""
        with self._lock:
            return all(since is not None and since <= other for other in self._waiting.values())

    def _available_to(self, account: "Account") -> int:
        return self.usable - sum(self._claims.values()) + self._claims.get(account, 0)


class Account:
    """What one batch holds of a budget."""

    def __init__(self, budget: MemoryBudget, share: float) -> None:
        self._budget = budget
        self.limit = int(budget.usable * share)
        self.kept_when_idle = self.limit // 32

    @property
    def available(self) -> int:
        """The largest claim that would succeed now."""
        return min(self.limit, self._budget.available_to(self))

    def claim(self, size: int) -> bool:
        return size <= self.limit and self._budget.claim(self, size)

    def admit(self, waiting: Sequence[Request], attempt: Callable[[], int]) -> int:
        """Run an attempt at admission if it is this batch's turn, and count those that joined."""
        since = waiting[0].first_in_line_since if waiting else None
        count = attempt() if waiting and self._budget.is_next(since) else 0
        self._budget.set_waiting(self, None if count else since)
        return count

    def release(self) -> None:
        self._budget.claim(self, 0)
        self._budget.set_waiting(self, None)

    def require(self, size: int) -> None:
        """Refuse a request that needs more than this account could ever claim."""
        if size > self.limit:
            needed = size * self._budget.size / max(self.limit, 1)
            raise InputError(
                f"This request needs a cache_bytes of about {_megabytes(needed)}, and the model "
                f"was loaded with {_megabytes(self._budget.size)}. Shorten the input, ask for "
                "fewer beams or tokens, or raise cache_bytes."
            )


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.{0 if size > 1e7 else 2}f} MB"
