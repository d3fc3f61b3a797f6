"""An ensemble's members, and how each follows the leader's output in its own KV cache."""

from dataclasses import dataclass
from typing import NamedTuple

from runtime.bundle.folder import Bundle
from runtime.core.arrays import Array
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.step import Backend
from runtime.core.tree import Node, path_to
from runtime.decoding.logits_processors import penalise
from runtime.ensemble.vocabulary import Vocabulary
from runtime.inputs.processor import BundleProcessor


@dataclass(frozen=True)
class Member:
    backend: Backend
    bundle: Bundle
    processor: BundleProcessor
    vocabulary: Vocabulary
    weight: float
    template: str | None
    shares_ids: bool  # with the leader


class Opinion(NamedTuple):
    """A member's scores at one node."""

    member: Member
    scores: Scores
    node: Node
    penalty: float

    def logits(self) -> Array:
        """With the repetition penalty, which depends on the sign of a member's own logits."""
        if self.penalty == 1:
            return self.scores.logits()
        return penalise(self.scores.logits(), list(set(tokens_to(self.node))), self.penalty)


class Follower:
    """Finds, for a node of the ensemble's output, the same text in one member's request."""

    def __init__(self, member: Member, leader: Member, request: Request, own: Request) -> None:
        self.request = own
        self._member = member
        self._leader = leader
        self._start = request.output_start
        self._root = [None, *own.tree.chain(own.prompt[: own.output_start])][-1]
        self._nodes: dict[Node | None, Node] = {}

    def node_for(self, node: Node) -> Node | None:
        """None once the text has outgrown the member's positions."""
        found = self._same_ids(node) if self._member.shares_ids else self._same_text(node)
        positions = self._member.processor.network.target_positions
        return None if positions and found and found.position >= positions else found

    def _same_ids(self, node: Node | None) -> Node | None:
        pending = []
        while node and node.position >= self._start and node not in self._nodes:
            pending.append(node)
            node = node.parent
        found = self._nodes.get(node, self._root)
        for link in reversed(pending):
            found = self._nodes[link] = self.request.tree.child(found, link.token)
        return found

    def _same_text(self, node: Node) -> Node | None:
        # The tree holds one node per sequence, so the cache keeps the longest common prefix.
        text = self._leader.vocabulary.text_of(tokens_to(node, self._start))
        tokens = self._member.vocabulary.retell(text, at_start=bool(self.request.source))
        return [self._root, *self.request.tree.chain(tokens, self._root)][-1]


def tokens_to(node: Node, start: int = 0) -> list[int]:
    """The tokens from position `start` up to a node."""
    return [link.token for link in path_to(node, start)]
