"""An ensemble as one more implementation of the step interface."""

from collections.abc import Callable, Sequence

from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.step import Asks
from runtime.core.tree import Node
from runtime.ensemble.members import Follower, Member, Opinion

# For each asked node, its members' opinions, the leader's first -> that node's scores.
Method = Callable[[Sequence[Sequence[Opinion]]], list[Scores]]


class EnsembleBackend:
    drafts = keeps_apart = False

    def __init__(self, members: Sequence[Member], method: Method) -> None:
        self.device = members[0].backend.device
        self._members = members
        self._method = method

    def open(self) -> "EnsembleBatch":
        return EnsembleBatch(self._members, self._method)

    def by_core(self) -> list["EnsembleBackend"]:
        return []


class EnsembleBatch:
    def __init__(self, members: Sequence[Member], method: Method) -> None:
        self._members = members
        self._method = method
        self._batches = [member.backend.open() for member in members]
        self._followers: dict[Request, list[Follower]] = {}

    def room(self, waiting: Sequence[Request]) -> int:
        return min(
            batch.room([request.members[index] for request in waiting])
            for index, batch in enumerate(self._batches)
        )

    def admit(self, requests: Sequence[Request]) -> None:
        for index, batch in enumerate(self._batches):
            batch.admit([request.members[index] for request in requests])
        for request in requests:
            self._followers[request] = [
                Follower(member, self._members[0], request, own)
                for member, own in zip(self._members, request.members, strict=True)
            ]

    def step(self, asks: Asks) -> dict[Request, list[Scores]]:
        places = [(request, node) for request, nodes in asks.items() for node in nodes]
        opinions: list[list[Opinion]] = [[] for _ in places]
        for index, (member, batch) in enumerate(zip(self._members, self._batches, strict=True)):
            own = [self._followers[request][index].node_for(node) for request, node in places]
            wanted: dict[Request, list[Node]] = {}
            for (request, _), node in zip(places, own, strict=True):
                if node is not None and node not in wanted.setdefault(request.members[index], []):
                    wanted[request.members[index]].append(node)
            for nodes in wanted.values():
                nodes.sort(key=lambda node: node.position)  # parents before children
            found = {
                node: scores
                for request, answers in batch.step(wanted).items()
                for node, scores in zip(wanted[request], answers, strict=True)
            }
            for (request, _), node, said in zip(places, own, opinions, strict=True):
                if node is not None:
                    said.append(
                        Opinion(member, found[node], node, request.options.repetition_penalty)
                    )
        combined = iter(self._method(opinions))
        return {request: [next(combined) for _ in nodes] for request, nodes in asks.items()}

    def release(self, request: Request) -> None:
        del self._followers[request]
        for batch, own in zip(self._batches, request.members, strict=True):
            batch.release(own)
