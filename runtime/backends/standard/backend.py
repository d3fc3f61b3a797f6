"""The step interface over the standard layout, where each sequence has a cache row of its own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from runtime.backends import batching
from runtime.bundle.manifest import Network
from runtime.bundle.ports import PAST, PRESENT
from runtime.core.arrays import Array, pad_right
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.step import Asks
from runtime.core.tree import Node

_CHUNK = 256  # these graphs give logits for every token that they read
_GUESSED_SLOT_BYTES = 1 << 17


class Graphs(Protocol):
    """Three graphs, and their kind of tensor."""

    device: str
    takes_many_tokens: bool  # whether decoder-with-past does

    def run(self, graph: str, inputs: Mapping[str, Any]) -> dict[str, Any]: ...

    def take_rows(self, tensors: Mapping[str, Any], rows: Array) -> dict[str, Any]: ...

    def scores(self, logits: Any, places: Array) -> list[Scores]:
        """For some of [batch, tokens], counted row by row."""

    def to_device(self, array: Array) -> Any: ...

    def to_host(self, tensor: Any) -> Array: ...


@dataclass(eq=False)
class _Cohort:
    """Sequences whose caches are rows of the same tensors."""

    requests: list[Request]
    source: dict[str, Any]  # what stays the same from step to step
    past: dict[str, Any] = field(default_factory=dict)
    mask: Array | None = None  # over `past`, whose rows a decoder-only model pads on the left


class _Lane(NamedTuple):
    cohort: _Cohort
    row: int
    last: Node | None


class _Extension(NamedTuple):
    request: Request
    row: int
    nodes: list[Node]


class StandardBackend:
    drafts = keeps_apart = False

    def __init__(self, graphs: Graphs, network: Network) -> None:
        self.graphs = graphs
        self.network = network
        self.device = graphs.device

    def by_core(self) -> list["StandardBackend"]:
        return []

    def open(self) -> "StandardBatch":
        return StandardBatch(self.graphs, self.network)

    def encode(self, sources: Sequence[Sequence[int]]) -> Array:
        return self.graphs.to_host(_encode(self.graphs, sources)["encoder_hidden_states"])


class StandardBatch:
    def __init__(self, graphs: Graphs, network: Network) -> None:
        self._graphs = graphs
        self._network = network
        self._lanes: dict[Request, list[_Lane]] = {}

    def room(self, waiting: Sequence[Request]) -> int:
        if self._lanes:  # newcomers could not share the running requests' steps
            return 0
        shape = self._network.self_cache
        count = batching.room([], waiting, shape.token_bytes if shape else _GUESSED_SLOT_BYTES)
        return len(next(batching.runs([request.size for request in waiting[:count]], most=4096)))

    def admit(self, requests: Sequence[Request]) -> None:
        sources = [request.source for request in requests]
        cohort = _Cohort(list(requests), _encode(self._graphs, sources) if sources[0] else {})
        for row, request in enumerate(requests):
            self._lanes[request] = [_Lane(cohort, row, None)]

    def step(self, asks: Asks) -> dict[Request, list[Scores]]:
        groups: dict[tuple[_Cohort, int, int], list[_Extension]] = defaultdict(list)
        for request, asked in asks.items():
            for lane, nodes in self._routes(request, asked):
                dropped = lane.last.position + 1 - nodes[0].position if lane.last else 0
                paddable = lane.last is None and not self._network.has_encoder
                key = (lane.cohort, dropped, 0 if paddable else len(nodes))
                groups[key].append(_Extension(request, lane.row, nodes))
            self._lanes[request] = []
        wanted = {node for asked in asks.values() for node in asked}
        scores: dict[Node, Scores] = {}
        for (old, dropped, _), extensions in groups.items():
            cohort = self._select(old, extensions, dropped)
            scores |= self._extend(cohort, [nodes for _, _, nodes in extensions], wanted)
            for row, (request, _, nodes) in enumerate(extensions):
                self._lanes[request].append(_Lane(cohort, row, nodes[-1]))
        return {request: [scores[node] for node in asked] for request, asked in asks.items()}

    def release(self, request: Request) -> None:
        del self._lanes[request]

    def tensors(self, request: Request) -> dict[str, Array]:
        """A request's cached keys and values, each [heads, tokens, head size], for parity."""
        cohort, row, last = self._lanes[request][0]
        found = {}
        for name, tensor in (cohort.source | cohort.past).items():
            if name.startswith(PAST) and last is not None:
                _, layer, *_, part = name.split(".")
                plane = self._graphs.to_host(tensor)[row]
                if ".encoder." in name:
                    found[f"cross.{layer}.{part}"] = plane[:, : len(request.source)]
                else:
                    found[f"present.{layer}.{part}"] = plane[:, -last.position - 1 :]
        return found

    def _routes(self, request: Request, asked: Sequence[Node]) -> list[tuple[_Lane, list[Node]]]:
        """For each sequence in `asked`, the lane to go on from and the nodes to add."""
        lanes = self._lanes[request]
        by_last = {lane.last: lane for lane in lanes}
        routes: dict[Node, tuple[_Lane, list[Node]]] = {}
        for node in asked:
            if node.parent in routes:
                lane, nodes = routes.pop(node.parent)
            elif node.parent in by_last:
                lane, nodes = by_last[node.parent], []
            else:
                options = [(lane, _nodes_after(lane.last, node.parent)) for lane in lanes]
                lane, nodes = min(options, key=lambda option: len(option[1]))
            routes[node] = lane, [*nodes, node]
        return list(routes.values())

    def _select(self, old: _Cohort, extensions: list[_Extension], dropped: int) -> _Cohort:
        """Some rows of a cohort, less their last `dropped` tokens."""
        requests = [extension.request for extension in extensions]
        rows = np.array([extension.row for extension in extensions])
        source, past, mask = old.source, old.past, old.mask
        if requests != old.requests:  # beams that only swap places keep the same source
            source = self._graphs.take_rows(source, rows)
        if not np.array_equal(rows, np.arange(len(old.requests))):
            past, mask = self._graphs.take_rows(past, rows), None if mask is None else mask[rows]
        if dropped:
            past = {name: tensor[:, :, :-dropped] for name, tensor in past.items()}
            mask = None if mask is None else mask[:, :-dropped]
        return _Cohort(requests, source, past, mask)

    def _extend(
        self, cohort: _Cohort, rows: list[list[Node]], wanted: set[Node]
    ) -> dict[Node, Scores]:
        width = max(map(len, rows))
        padded: list[list[Node | None]] = [[None] * (width - len(row)) + [*row] for row in rows]
        scores: dict[Node, Scores] = {}
        start = 0
        while start < width:
            size = _CHUNK if self._graphs.takes_many_tokens or not cohort.past else 1
            chunk = [row[start : start + size] for row in padded]
            logits = self._run(cohort, chunk)
            flat = [node for row in chunk for node in row]
            places = {place: node for place, node in enumerate(flat) if node and node in wanted}
            if places:
                found = self._graphs.scores(logits, np.array(list(places)))
                scores |= dict(zip(places.values(), found, strict=True))
            start += size
        return scores

    def _run(self, cohort: _Cohort, chunk: list[list[Node | None]]) -> Any:
        def table(attribute: str) -> Array:
            return np.array(
                [[getattr(node, attribute, 0) for node in row] for row in chunk], np.int64
            )

        inputs = cohort.source | cohort.past | {"input_ids": table("token")}
        if not self._network.has_encoder:
            mask = np.array([[node is not None for node in row] for row in chunk], np.int64)
            cohort.mask = mask if cohort.mask is None else np.hstack([cohort.mask, mask])
            inputs |= {"attention_mask": cohort.mask, "position_ids": table("position")}
        outputs = self._graphs.run("decoder_with_past" if cohort.past else "decoder_init", inputs)
        cache = {
            PAST + name.removeprefix(PRESENT): tensor
            for name, tensor in outputs.items()
            if name.startswith(PRESENT)
        }
        cohort.past = {name: tensor for name, tensor in cache.items() if ".encoder." not in name}
        cohort.source = cohort.source | {n: t for n, t in cache.items() if n not in cohort.past}
        return outputs["logits"]


def _encode(graphs: Graphs, sources: Sequence[Sequence[int]]) -> dict[str, Any]:
    ids, mask = map(graphs.to_device, pad_right(sources))
    outputs = graphs.run("encoder", {"input_ids": ids, "attention_mask": mask})
    return {"encoder_hidden_states": outputs["last_hidden_state"], "encoder_attention_mask": mask}


def _nodes_after(last: Node | None, node: Node | None) -> list[Node]:
    """`node` and its ancestors, from the first that is not also one of `last`'s."""
    nodes = []
    while node is not None and node is not last:
        if last is not None and last.position >= node.position:
            last = last.parent
        else:
            nodes.append(node)
            node = node.parent
    return nodes[::-1]
