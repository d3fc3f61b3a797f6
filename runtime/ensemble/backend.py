"""An ensemble as one more implementation of the step interface."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from runtime.core.arrays import Array
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.step import Asks, Batch
from runtime.core.tree import Node
from runtime.ensemble.members import Follower, Member, Opinion

# For each asked node, its members' opinions, the leader's first -> that node's scores.
Method = Callable[[Sequence[Sequence[Opinion]]], list[Scores]]


class EnsembleBackend:
    """Each member's KV caches count towards that member's own memory budget."""

    has_draft_model = gains_from_lookup = False
    replicas = 1

    def __init__(self, members: Sequence[Member], method: Method) -> None:
        self._backends = backends = [member.backend for member in members]
        self.device = backends[0].device
        self.vocab_size = backends[0].vocab_size
        # Each member keeps its own rows apart. The scheduler must only know to replay its passes.
        self.invariance = max(backend.invariance for backend in backends)
        self._shares = [1 / backends.count(backend) for backend in backends]
        self._members = members
        self._method = method

    def open(self, share: float | None = None) -> "EnsembleBatch":
        pairs = zip(self._backends, self._shares, strict=True)
        batches = [backend.open(share and share * own) for backend, own in pairs]
        return EnsembleBatch(self._members, self._method, batches)

    def check_fits(self, request: Request, share: float = 1, worst_case: bool = False) -> None:
        for index, backend in enumerate(self._backends):
            own = _member_request(request, index)
            backend.check_fits(own, share * self._shares[index], worst_case)

    def own_core(self) -> AbstractContextManager[None]:
        return nullcontext()

    def expire(self, seconds: float) -> None:
        for backend in self._backends:
            backend.expire(seconds)


class EnsembleBatch:
    def __init__(self, members: Sequence[Member], method: Method, batches: Sequence[Batch]) -> None:
        self._members = members
        self._method = method
        self._batches = batches
        self._followers: dict[Request, list[Follower]] = {}

    @property
    def max_scored(self) -> int:
        return min(batch.max_scored for batch in self._batches)

    def admit(self, waiting: Sequence[Request]) -> int:
        """As many as every member can take."""
        counts = [len(waiting)]
        for index, batch in enumerate(self._batches):
            counts.append(batch.admit([_member_request(x, index) for x in waiting[: counts[-1]]]))
        for index, batch in enumerate(self._batches):
            for request in waiting[counts[-1] : counts[index + 1]]:
                batch.release(request.members[index])
        for request in waiting[: counts[-1]]:
            self._followers[request] = [
                Follower(member, self._members[0], request, own)
                for member, own in zip(self._members, request.members, strict=True)
            ]
        return counts[-1]

    def prefill(self, asks: Asks, tokens: int) -> list[Request]:
        unready: set[Request] = set()
        for index, batch in enumerate(self._batches):
            own_asks = self._member_asks(asks, index)[1]
            unready |= own_asks.keys() - batch.prefill(own_asks, tokens)
        return [request for request in asks if unready.isdisjoint(request.members)]

    def reserve(self, asks: Asks) -> None:
        for index, batch in enumerate(self._batches):
            batch.reserve(self._member_asks(asks, index)[1])

    def step(self, asks: Asks) -> dict[Request, list[Scores]]:
        members = [self._member_asks(asks, index) for index in range(len(self._batches))]
        for batch, (_, own_asks) in zip(self._batches, members, strict=True):
            batch.reserve(own_asks)  # so that either all the members step or none does
        penalties = [x.options.repetition_penalty for x, nodes in asks.items() for _ in nodes]
        opinions: list[list[Opinion]] = [[] for _ in penalties]
        for member, batch, (own, own_asks) in zip(
            self._members, self._batches, members, strict=True
        ):
            found = {
                node: scores
                for request, answers in batch.step(own_asks).items()
                for node, scores in zip(own_asks[request], answers, strict=True)
            }
            for node, penalty, said in zip(own, penalties, opinions, strict=True):
                if node is not None:
                    said.append(Opinion(member, found[node], node, penalty))
        combined = iter(self._method(opinions))
        return {request: [next(combined) for _ in nodes] for request, nodes in asks.items()}

    def align(self, request: Request, tokens: Sequence[int]) -> Array:
        """By the leader alone."""
        return self._batches[0].align(request.members[0], tokens)

    def release(self, request: Request) -> None:
        del self._followers[request]
        for batch, own in zip(self._batches, request.members, strict=True):
            batch.release(own)

    def trim(self) -> None:
        for batch in self._batches:
            batch.trim()

    def close(self) -> None:
        for batch in self._batches:
            batch.close()
        # An error's traceback may keep this batch alive, and must not keep the weights.
        del self._members, self._method, self._followers

    def _member_asks(self, asks: Asks, index: int) -> tuple[list[Node | None], Asks]:
        """One member's node for each asked node, and those nodes as that member's own asks."""
        own: list[Node | None] = []
        own_asks: dict[Request, list[Node]] = {}
        for request, nodes in asks.items():
            found = [self._followers[request][index].node_for(node) for node in nodes]
            own += found
            if distinct := dict.fromkeys(filter(None, found)):
                own_asks[request.members[index]] = sorted(distinct, key=lambda node: node.position)
        return own, own_asks


def _member_request(request: Request, index: int) -> Request:
    """A member has an input of its own, and takes the length and width of the ensemble's output."""
    own = request.members[index]
    prompt = own.output_start + len(request.prompt) - request.output_start
    own.demand = request.demand._replace(source=own.source_length, prompt=prompt)
    own.was_preempted, own.first_in_line_since = request.was_preempted, request.first_in_line_since
    return own
