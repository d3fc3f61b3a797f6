"""The step interface over the standard layout, where each sequence has a row of the KV cache."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from runtime.backends.batching import FREE_PADDING, group_rows
from runtime.backends.encoder_inputs import encoder_inputs
from runtime.backends.standard.capacity import Capacity
from runtime.bundle.manifest import Network
from runtime.bundle.ports import ALIGNMENT, PAST, PRESENT
from runtime.core.arrays import Array, pad_right
from runtime.core.budget import MemoryBudget
from runtime.core.request import Request
from runtime.core.scores import Scores
from runtime.core.step import Asks, BatchInvariance
from runtime.core.tree import Node

_COHORT_TOKENS = 4096  # of the inputs that are prefilled together, with their padding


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

    def trim(self) -> None:
        """Give back working memory."""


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
    has_draft_model = gains_from_lookup = False
    replicas = 1
    invariance = BatchInvariance()

    def __init__(self, graphs: Graphs, network: Network, budget: MemoryBudget) -> None:
        self.graphs = graphs
        self.network = network
        self.budget = budget
        self.device = graphs.device
        self.vocab_size = network.vocab_size

    def open(self, share: float | None = None) -> "StandardBatch":
        capacity = Capacity(self.network, self.budget.open(share))
        return StandardBatch(self.graphs, self.network, capacity)

    def check_fits(self, request: Request, share: float = 1, worst_case: bool = False) -> None:
        Capacity(self.network, self.budget.open(share)).check_fits(request, worst_case)

    def own_core(self) -> AbstractContextManager[None]:
        return nullcontext()

    def expire(self, seconds: float) -> None:
        """This layout has no prefix cache."""

    def encode(self, requests: Sequence[Request]) -> Array:
        """The encoder's hidden states, padded on the right."""
        return self.graphs.to_host(_encode(self.graphs, requests)["encoder_hidden_states"])


class StandardBatch:
    def __init__(self, graphs: Graphs, network: Network, capacity: Capacity) -> None:
        self._graphs = graphs
        self._network = network
        self._capacity = capacity
        self._lanes: dict[Request, list[_Lane]] = {}  # none until a request's first step

    @property
    def max_scored(self) -> int:
        return self._capacity.workspace.scored

    def admit(self, waiting: Sequence[Request]) -> int:
        if self._lanes:  # newcomers could not share the running requests' steps
            return 0
        count = self._capacity.admit(waiting)
        self._lanes = {request: [] for request in waiting[:count]}
        return count

    def prefill(self, asks: Asks, tokens: int) -> list[Request]:
        """These graphs take an input whole, so this only picks some that are of like length."""
        sizes = [request.size for request in asks]
        groups = group_rows(sizes, _COHORT_TOKENS, BatchInvariance(), FREE_PADDING)
        return list(asks)[: len(next(groups, ()))]

    def reserve(self, asks: Asks) -> None:
        longest = max((node.position + 1 for nodes in asks.values() for node in nodes), default=0)
        self._capacity.reserve(list(self._lanes), longest)

    def step(self, asks: Asks) -> dict[Request, list[Scores]]:
        self.reserve(asks)
        self._begin([request for request in asks if not self._lanes[request]])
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

    def align(self, request: Request, tokens: Sequence[int]) -> Array:
        cohort, row, _ = self._lanes[request][0]
        encoded = cohort.source["encoder_hidden_states"][row : row + 1]
        inputs = {"input_ids": np.array([tokens], np.int64), "encoder_hidden_states": encoded}
        return self._graphs.to_host(self._graphs.run("decoder_init", inputs)[ALIGNMENT][0])

    def release(self, request: Request) -> None:
        del self._lanes[request]
        if not self._lanes:
            self._capacity.account.release()

    def trim(self) -> None:
        self._capacity.account.release()
        if self._capacity.was_large:
            self._capacity.was_large = False
            self._graphs.trim()

    def close(self) -> None:
        self._capacity.account.release()
        # An error's traceback may keep this batch alive, and must not keep the weights.
        del self._graphs, self._lanes

    def tensors(self, request: Request) -> dict[str, Array]:
        """A request's cached keys and values, each [heads, tokens, head size], for parity."""
        cohort, row, last = self._lanes[request][0]
        found = {}
        for name, tensor in (cohort.source | cohort.past).items():
            if name.startswith(PAST) and last is not None:
                _, layer, *_, part = name.split(".")
                cached = self._graphs.to_host(tensor)[row]
                if ".encoder." in name:
                    found[f"cross.{layer}.{part}"] = cached[:, : request.source_length]
                else:
                    found[f"present.{layer}.{part}"] = cached[:, -last.position - 1 :]
        return found

    def _begin(self, requests: list[Request]) -> None:
        """Encode some new requests' sources together."""
        if requests:
            source = _encode(self._graphs, requests) if self._network.has_encoder else {}
            cohort = _Cohort(requests, source)
            for row, request in enumerate(requests):
                self._lanes[request] = [_Lane(cohort, row, None)]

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
            takes_many = self._graphs.takes_many_tokens or not cohort.past
            size = self._capacity.chunk(len(rows)) if takes_many else 1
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


def _encode(graphs: Graphs, requests: Sequence[Request]) -> dict[str, Any]:
    inputs = {name: graphs.to_device(array) for name, array in encoder_inputs(requests).items()}
    hidden = graphs.run("encoder", inputs)["last_hidden_state"]
    mask = graphs.to_device(pad_right([[1] * request.source_length for request in requests])[1])
    return {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}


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
