"""The `Ensemble` class: choosing a method, and checking that the members can take it."""

import math
import os
from collections.abc import Sequence
from functools import partial
from numbers import Real

from runtime.core.errors import OptionError, suggestion
from runtime.core.optimizations import ALL
from runtime.core.options import as_list
from runtime.ensemble import shared, union
from runtime.ensemble.backend import EnsembleBackend, Method
from runtime.ensemble.deepen import Deepen
from runtime.ensemble.inputs import EnsembleProcessor
from runtime.ensemble.members import Member
from runtime.ensemble.vocabulary import Vocabulary
from runtime.loading import load
from runtime.model import BundleModel, Model

METHODS = ("auto", "mean", "product", "union", "deepen")
_MOST_STEPS = 100


class Ensemble(Model):
    """Two or more models that choose each token together. It has the whole model interface.

    The first member leads: its tokenizer, defaults and end token apply. `templates` gives each
    member its own prompt. `steps` and `learning_rate` are for `deepen`.
    """

    def __init__(
        self,
        members: Sequence[Model | str | os.PathLike[str]],
        weights: Sequence[float] | None = None,
        method: str = "auto",
        *,
        templates: Sequence[str | None] | None = None,
        steps: int | None = None,
        learning_rate: float | None = None,
    ) -> None:
        if not isinstance(members, list | tuple) or len(members) < 2:
            raise OptionError("An ensemble takes a list of two or more models.")
        if method not in METHODS:
            raise OptionError(f"Unknown method {method!r}.{suggestion(str(method), METHODS)}")
        if templates is not None and (isinstance(templates, str) or len(templates) != len(members)):
            raise OptionError(f"templates needs one entry for each of the {len(members)} members.")
        rows = zip(
            members, _shares(weights, len(members)), templates or [None] * len(members), strict=True
        )
        joined: list[Member] = []
        for model, weight, template in rows:
            if weight:
                joined.append(_member(model, weight, template, joined[0] if joined else None))
        one_vocabulary = all(member.shares_ids for member in joined)
        if method == "auto":
            method = "mean" if one_vocabulary else "union"
        if method in ("mean", "product") and not one_vocabulary:
            raise OptionError(
                f"{method} needs one vocabulary, and these members differ. Use union or deepen."
            )
        self.method = method
        combine = _method(method, joined, steps, learning_rate)
        super().__init__(EnsembleBackend(joined, combine), EnsembleProcessor(joined, method), ALL)


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1 / count] * count
    if not hasattr(weights, "__len__") or len(weights) != count:
        raise OptionError(f"weights needs one number for each of the {count} members.")
    if not all(isinstance(x, Real) and 0 <= x < math.inf for x in weights) or not any(weights):
        raise OptionError(
            f"weights must be finite, not negative, and not all 0; got {list(weights)}."
        )
    return [float(weight / sum(weights)) for weight in weights]


def _member(model: object, weight: float, template: str | None, leader: Member | None) -> Member:
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if not isinstance(model, BundleModel):
        raise OptionError(
            f"A member is a loaded model or a bundle's path, not {type(model).__name__}."
        )
    processor = model.processor
    ends = as_list(processor.defaults.get("eos_token_id"))
    vocabulary = Vocabulary(processor.tokenizer, processor.network.vocab_size, ends)
    shares_ids = leader is None or vocabulary.pieces == leader.vocabulary.pieces
    return Member(
        model.scheduler.backend, model.bundle, processor, vocabulary, weight, template, shares_ids
    )


def _method(
    name: str, members: Sequence[Member], steps: int | None, learning_rate: float | None
) -> Method:
    if name == "deepen":
        steps, rate = (
            5 if steps is None else steps,
            0.15 if learning_rate is None else learning_rate,
        )
        if not (isinstance(steps, int) and 0 <= steps <= _MOST_STEPS):
            raise OptionError(f"steps must be a whole number from 0 to {_MOST_STEPS}.")
        if not (isinstance(rate, Real) and 0 <= rate < math.inf):
            raise OptionError("learning_rate must be a finite number, 0 or more.")
        return Deepen(members, steps, rate)
    if steps is not None or learning_rate is not None:
        raise OptionError(f"steps and learning_rate are for deepen, not {name}.")
    if name == "union":
        return union.combine
    size = min(member.vocabulary.size for member in members)
    return partial(shared.combine, vocab_size=size, mean=name == "mean")
