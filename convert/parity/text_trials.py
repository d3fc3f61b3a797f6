"""`Trials` for a model that reads text."""

from collections.abc import Callable, Sequence
from typing import Any

from convert.case import Case
from convert.checkpoint.source import Checkpoint
from convert.parity.generations import Output
from convert.parity.reference import Reference
from convert.parity.report import Check
from convert.parity.samples import PROSE, SAMPLES, Inputs
from runtime.bundle.manifest import Network
from runtime.inputs.forms import Input
from runtime.model import Model

_OUTPUT_TOKENS = 32
_INPUT_TOKENS = 256
_MEASURED_TOKENS = 1536  # every layer's activations are held for these, until the backward pass
_GATED_TOKENS = 4096


class TextTrials:
    def __init__(
        self, checkpoint: Checkpoint, inputs: Inputs, network: Network, own: Sequence[Input]
    ) -> None:
        """`own` is the user's samples, if there are any."""
        self.inputs = inputs
        self._checkpoint, self._network, self._own = checkpoint, network, own

    def reference(self) -> Reference:
        return Reference(self._checkpoint)

    def cases(self) -> list[Case]:
        return self.inputs.cases(self._own or SAMPLES)

    def long_cases(self, reference: Reference, others: Sequence[Case]) -> list[Case]:
        """Past eager mode's window and the bundle's, since either may lack the other's."""
        reach = max(reference.reach, self._network.sliding_window or 0)
        covered = max(len(case.target) for case in others)
        case = self.inputs.long_case(self._own or SAMPLES, reach, covered)
        return [case] if reach and case else []

    def prose_case(self) -> Case:
        return self.inputs.prose_case()

    def natural_cases(self, reference: Callable[[], Reference], *, held_out: bool) -> list[Case]:
        items: Sequence[Input] = self._own or SAMPLES + PROSE
        items = [*items[1::2], *items[::2]] if held_out else items[::2]
        most = _GATED_TOKENS if held_out else _MEASURED_TOKENS
        prompts: list[list[int]] = []
        for item in items:
            more = [*prompts, self.inputs.prompt(item, _INPUT_TOKENS)]
            if len(more) * max(map(len, more)) <= most:
                prompts = more
        if not self._network.has_encoder:
            return [Case([], ids) for ids in prompts]
        length = min(_OUTPUT_TOKENS, (self._network.target_positions or 1 << 30) - 1)
        outputs = reference().outputs(prompts, length)
        return [Case(*pair) for pair in zip(prompts, outputs, strict=True)]

    def prompts(self) -> list[Any]:
        return [self.inputs.prompt(item, _INPUT_TOKENS) for item in self._own or SAMPLES[:2]]

    def shown_prompts(self) -> list[tuple[str, Any]]:
        prompts = [(x, self.inputs.prompt(x, _INPUT_TOKENS)) for x in (self._own or SAMPLES)[:3]]
        return [(str(x if self._checkpoint.tokenizer else ids), ids) for x, ids in prompts]

    def search(self, model: Model, prompts: list[Any], options: dict[str, Any]) -> list[Output]:
        masks = [[1] * len(ids) for ids in prompts]
        found = model.search(prompts, scored=False, attention_mask=masks, **options)
        return [Output(best.token_ids, best.score) for best, *_ in found]

    def compare_features(self, model: Model) -> list[Check]:
        return []
