"""Draft and verify: something cheap guesses some steps, and one exact step checks them.

A guess decides only which scores are computed ahead of need. The strategy then runs on exact
scores, for as long as it asks for ones that are there, so any draft gives the same output.
"""

from collections.abc import Sequence
from math import isfinite

from runtime.core.request import Request
from runtime.core.step import DraftingBatch
from runtime.core.tree import Node
from runtime.decoding.search import Search
from runtime.speculative.draft_length import DraftLength, Guesses

MOST_SEQUENCES = 8  # with more, a step is bound by arithmetic, which drafting only adds to
_MARGIN = 0.1  # how far off a drafted log-probability may well be

Nodes = dict[Request, dict[Node, None]]  # in order, parents first


def guess(
    batch: DraftingBatch, searches: Sequence[Search], planner: DraftLength
) -> tuple[dict[Request, list[Node]], Guesses]:
    """The nodes that the searches would ask for if the guesses were right.

    A quantized copy of the model guesses until copying earlier text looks the better bet.
    """
    steps, forks = planner.steps(), [search.fork(_MARGIN) for search in searches]
    nodes: Nodes = {fork.request: dict.fromkeys(fork.asks()) for fork in forks}
    guesses = Guesses(0)
    while forks:
        if len(searches) == 1 and (copied := _copy(forks[0], planner, guesses.drafted, nodes)):
            guesses = copied
            break
        if guesses.drafted == steps:
            break
        guesses = Guesses(guesses.drafted + 1)
        forks = _draft(batch, forks, nodes, steps - guesses.drafted)
    return {request: list(asked) for request, asked in nodes.items()}, guesses


def _draft(batch: DraftingBatch, forks: Sequence[Search], nodes: Nodes, ahead: int) -> list[Search]:
    """Take the forks one step on, and return those that are worth taking further."""
    asks = {fork.request: list(dict.fromkeys(fork.asks())) for fork in forks}
    drafted = batch.draft(asks, ahead, _MARGIN)
    if not all(isfinite(row.log_sum_exp) for rows in drafted.values() for row in rows):
        return []
    for fork in forks:
        scores = dict(zip(asks[fork.request], drafted[fork.request], strict=True))
        fork.advance([scores[node] for node in fork.asks()])
        # An output's last token is never read, and may have no position to be read at.
        alternates = [
            node for node in fork.alternates if node.position < fork.request.max_length - 1
        ]
        nodes[fork.request].update(dict.fromkeys(fork.asks() + alternates))
    # After a close call, both sides are checked and nothing is built on either.
    return [fork for fork in forks if fork.paths and not fork.alternates]


def copy_by_rule(search: Search) -> list[Node]:
    """Guesses after a greedy search's node, which depend on nothing but its own tokens."""
    request = search.request
    if request.options.width > 1 or request.options.do_sample or not search.can_be_drafted:
        return []
    (path,) = search.paths
    match = request.copier.match(path.history)
    if match is None:
        return []
    steps = min(match.length - 1, _room(search))  # a longer match is a surer one
    return request.tree.chain(match.following[:steps], path.node)


def _copy(fork: Search, planner: DraftLength, drafted: int, nodes: Nodes) -> Guesses | None:
    request, matches = fork.request, []
    for path in fork.paths:
        if (match := request.copier.match(path.history)) is None:
            return None
        matches.append(match)
    length = min(match.length for match in matches)
    room = min(_room(fork), *(len(match.following) for match in matches))
    if not (steps := planner.copied_steps(length, drafted, room)):
        return None
    for path, match in zip(fork.paths, matches, strict=True):
        nodes[request].update(dict.fromkeys(request.tree.chain(match.following[:steps], path.node)))
    return Guesses(drafted, steps, length)


def _room(search: Search) -> int:
    """How many more tokens can be read. An output's last never is."""
    return search.request.max_length - 1 - len(search.paths[0].history)
