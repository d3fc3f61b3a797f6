"""The tree of tokens that decoding grows for a request."""

from __future__ import annotations

from collections.abc import Iterable


class Node:
    """A token in the context of all its ancestors."""

    __slots__ = ("parent", "position", "token")

    def __init__(self, token: int, parent: Node | None) -> None:
        self.token = token
        self.parent = parent
        self.position: int = 0 if parent is None else parent.position + 1


class Tree:
    """Keeps one node per token sequence, so that beams, samples and proposals share their work."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Node | None, int], Node] = {}

    def child(self, parent: Node | None, token: int) -> Node:
        node = self._nodes.get((parent, token))
        if node is None:
            node = self._nodes[parent, token] = Node(token, parent)
        return node

    def chain(self, tokens: Iterable[int], parent: Node | None = None) -> list[Node]:
        """The nodes of `tokens`, each following the one before."""
        nodes = []
        for token in tokens:
            parent = self.child(parent, token)
            nodes.append(parent)
        return nodes


def path_to(node: Node | None, start: int = 0) -> list[Node]:
    """A node's ancestors from position `start` on, and then the node itself."""
    nodes = []
    while node is not None and node.position >= start:
        nodes.append(node)
        node = node.parent
    return nodes[::-1]
