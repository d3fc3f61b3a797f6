"""One input as a request for each member."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from runtime.core.errors import InputError, OptionError
from runtime.core.options import Options, as_list, scoring_options
from runtime.core.request import Request
from runtime.ensemble.members import Member
from runtime.inputs.forms import is_token_ids
from runtime.inputs.speech import SpeechInputs

# The options that shape each member's input. The rest are the leader's, and act once.
_INPUT_OPTIONS = (
    "template",
    "chat",
    "chat_template_kwargs",
    "tools",
    "continue_final_message",
    "sanitize_control_tokens",
    "add_special_tokens",
    "truncate",
    "max_input_tokens",
    "attention_mask",
)
_LANGUAGES = ("source_lang", "target_lang")


class EnsembleProcessor:
    def __init__(self, members: Sequence[Member], method: str) -> None:
        self.tokenizer = members[0].processor.tokenizer
        self.speech = _common_speech(members)
        self._members = members
        self._method = method
        if self.speech is not None and method not in ("mean", "product"):
            raise OptionError("Speech models need one vocabulary, and the method mean or product.")

    def options(self, given: Mapping[str, Any]) -> Options:
        return self._members[0].processor.options(self._options_of(self._members[0], given))

    def requests(
        self, items: Sequence[Any], given: Mapping[str, Any], targets: Sequence[Any] | None = None
    ) -> list[Request]:
        if any(map(is_token_ids, items)) and not all(x.shares_ids for x in self._members):
            raise InputError(
                "These members have different vocabularies, so give them text, not ids."
            )
        if given.get("template") and any(member.template for member in self._members):
            raise OptionError(
                "Give either the ensemble's templates or a call's template, not both."
            )
        leader, *others = self._members
        leading = leader.processor.requests(items, self._options_of(leader, given), targets)
        # Truncation leaves the others the same room to answer as the leader.
        room = {"max_new_tokens": leading[0].options.max_new_tokens if leading else None}
        following = [
            x.processor.requests(items, self._options_of(x, given) | room, targets) for x in others
        ]
        return [self._joined(own) for own in zip(leading, *following, strict=True)]

    def scoring_requests(
        self, items: Sequence[Any], targets: Sequence[Any], given: Mapping[str, Any]
    ) -> list[Request]:
        if self._method not in ("mean", "product"):
            raise OptionError(f"{self._method} cannot score a given text; mean and product can.")
        requests = self.requests(items, scoring_options(given), targets)
        for request, target in zip(requests, targets, strict=True):
            request.target = self._members[0].processor.target(request, target)
            for member, own in zip(self._members, request.members, strict=True):
                member.processor.target(own, request.target)  # which checks that it has room
        return requests

    def _options_of(self, member: Member, given: Mapping[str, Any]) -> dict[str, Any]:
        if member is self._members[0]:
            options = dict(given)
        else:
            options = {
                name: given[name] for name in (*_INPUT_OPTIONS, *_LANGUAGES) if name in given
            }
            options |= {"max_length": None, "num_return_sequences": 1}
        if any(x.processor.tokenizer.spec.languages for x in self._members):
            for name in () if member.processor.tokenizer.spec.languages else _LANGUAGES:
                options.pop(name, None)
        return options | ({"template": member.template} if member.template else {})

    def _joined(self, own: Sequence[Request]) -> Request:
        leader = own[0]
        self._check(leader.options)
        room = leader.max_length - leader.output_start
        for member, request in zip(self._members[1:], own[1:], strict=True):
            positions = member.processor.network.target_positions
            if member.shares_ids and positions:
                room = min(room, positions + 1 - request.output_start)
            elif not member.shares_ids and request.source:
                # The leader cannot force it for this member, and it may name the language.
                request.prompt += as_list(request.options.forced_bos_token_id)
                request.output_start = len(request.prompt)
        max_length = leader.output_start + room
        if max_length <= len(leader.prompt):
            raise InputError("The prompt and target_prefix exceed a member's positions.")
        return replace(
            leader,
            members=list(own),
            max_length=max_length,
            limit_was_chosen=leader.limit_was_chosen and max_length == leader.max_length,
            truncated=any(request.truncated for request in own),
            unknown_tokens=max(request.unknown_tokens for request in own),
            unknown_characters="".join(dict.fromkeys("".join(x.unknown_characters for x in own))),
        )

    def _check(self, options: Options) -> None:
        method = self._method
        if method in ("union", "deepen") and options.num_beams > 1:
            raise OptionError(
                f"{method} has no beam search. Pass num_beams=1 (the leader's default may be more)."
            )
        if method == "deepen" and options.do_sample:
            raise OptionError(
                "deepen decodes greedily. Pass do_sample=False, or use method='union'."
            )
        if method == "union" and options.processors:
            raise OptionError(
                "union's candidates span vocabularies, so it takes no logits_processor."
            )


def _common_speech(members: Sequence[Member]) -> SpeechInputs | None:
    found = [x.processor.speech for x in members if x.processor.speech]
    if not found:
        return None
    if len(found) < len(members):
        raise OptionError("An ensemble's members must all read text, or all read audio.")
    transforms = [x.transform for x in found]
    if len({(x.rate, x.n_fft, x.hop, x.bands, x.window_frames) for x in transforms}) > 1:
        raise OptionError("These speech models take different spectrograms.")
    return replace(found[0], members=len(members), positions=min(x.positions for x in found))
