"""A whole parity check: the files as written, through the runtime, against eager mode."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from convert.case import Case
from convert.checkpoint.source import Checkpoint
from convert.parity import quality, samples
from convert.parity.defaults import compare_defaults
from convert.parity.draft import compare_draft
from convert.parity.generations import compare_generations, search_ids
from convert.parity.reference import Reference
from convert.parity.report import Check, Report, Sample
from convert.parity.samples import Inputs
from convert.parity.tensors import (
    compare_chunked_encoder,
    compare_long_case,
    compare_tensors,
    run_cases,
    scored_positions,
)
from convert.parity.tokenizer import compare_tokenizer
from convert.settings import Settings
from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import Manifest, Probe
from runtime.bundle.probe import record_probe
from runtime.core.errors import GraphError
from runtime.core.options import UNSUPPORTED, as_list
from runtime.inputs.forms import Input
from runtime.loading import load_unverified
from runtime.model import BundleModel, Model

TOLERANCE = 5e-4  # about ten times the worst rounding seen on real models
_NEW_TOKENS = 12
_SAMPLE_TOKENS = 20
_PROMPT_TOKENS = 256
_DRAFTED_TOKENS = 24
# In log-probability. Another device rounds a low precision in other places than the CPU does.
_PROBE_TOLERANCES = {"fp32": 0.02}
_CHUNKED_TOLERANCE = 0.05  # in a low precision, where a GPU's kernels may round otherwise
_LOW_PRECISION_PROBE_TOLERANCE = 1.0


def check_parity(
    bundle: Bundle,
    checkpoint: Checkpoint,
    settings: Settings,
    device: str,
    count: Callable[[int], object],
) -> tuple[Report, Probe | None]:
    manifest = bundle.manifest
    kind = _Exactness if manifest.precision == "fp32" else _Quality
    start = as_list(manifest.generation.get("decoder_start_token_id"))
    source = None if manifest.tokenizer.kind == "none" else checkpoint.tokenizer
    inputs = Inputs(source, manifest.network, start)
    reference = Reference(checkpoint)
    comparison = kind(manifest, checkpoint, settings, inputs, reference)
    defaults = compare_defaults(reference.model.generation_config, manifest.generation)
    del reference
    gc.collect()  # the eager model goes before the bundle comes
    with load_unverified(bundle, device) as model:
        report = Report(model.device, comparison.limits, notes=checkpoint.notes + _chat_note(model))
        items = settings.samples or samples.SAMPLES
        report.checks += compare_tokenizer(source, model.processor.tokenizer, items)
        if manifest.source.sha256:  # a folder from Optimum has defaults of Optimum's making
            report.checks.append(defaults)
        try:
            for check in comparison.checks(model, report):
                report.checks.append(check)
                count(1)
            if manifest.network.encoder_stages and report.passed:
                limit = comparison.limits.get("tolerance", _CHUNKED_TOLERANCE)
                case = inputs.cases(items)[0]
                report.checks.append(compare_chunked_encoder(model.scheduler.backend, case, limit))
        except GraphError as error:  # a traced graph may run only at the sizes that it saw
            report.checks.append(Check("graphs", "every size of input", "does not run", str(error)))
        if not report.passed:
            return report, None
        tolerance = _PROBE_TOLERANCES.get(manifest.precision, _LOW_PRECISION_PROBE_TOLERANCE)
        # Always from the built-in text, since the manifest must not carry the user's.
        probe = inputs.cases(samples.SAMPLES)[2]
        return report, record_probe(model.scheduler.backend, *probe, tolerance)


class _Exactness:
    """fp32: every tensor within a tolerance, and the same tokens."""

    def __init__(
        self,
        manifest: Manifest,
        checkpoint: Checkpoint,
        settings: Settings,
        inputs: Inputs,
        reference: Reference,
    ) -> None:
        items = settings.samples or samples.SAMPLES
        self._tolerance = settings.tolerance or TOLERANCE
        self.limits = {"tolerance": self._tolerance}
        self._cases = inputs.cases(items)
        self._tensors = [reference.tensors(case, scored_positions(case)) for case in self._cases]
        self._long = [
            (case, reference.last_logits(case, len(scored_positions(case))).numpy())
            for case in _long_cases(manifest, inputs, reference, items, self._cases)
        ]
        self._draft_logits = None
        if "draft" in manifest.graphs.get("cpu", {}):
            self._draft_logits = reference.last_logits(self._cases[0], _DRAFTED_TOKENS)
        prompts = [inputs.prompt(item, _PROMPT_TOKENS) for item in settings.samples or items[:2]]
        beams = max(2, manifest.generation.get("num_beams", 1))
        greedy, with_beams = (_options(manifest, count, _NEW_TOKENS) for count in (1, beams))
        self._generations = {
            "greedy, alone and batched": [reference.generate(ids, greedy) for ids in prompts],
            f"{beams} beams": [reference.generate(prompts[0], with_beams)],
        }

    def checks(self, model: Model, report: Report) -> Iterator[Check]:
        backend, alone = model.scheduler.backend, slice(1, 3)
        actual = run_cases(backend, self._cases)
        actual += [run_cases(backend, [case])[0] for case in self._cases[alone]]
        yield from compare_tensors(self._tensors + self._tensors[alone], actual, self._tolerance)
        for case, logits in self._long:
            yield compare_long_case(backend, case, logits, self._tolerance)
        if self._draft_logits is not None and report.passed and backend.has_draft_model:
            yield compare_draft(backend, self._cases[0], self._draft_logits)
        for what, wanted in self._generations.items() if report.passed else ():
            check, ties = compare_generations(model, wanted, what, self._tolerance)
            report.ties += ties
            yield check


class _Quality:
    """Lower precisions: predictions close enough to pass the gate, and outputs to read."""

    def __init__(
        self,
        manifest: Manifest,
        checkpoint: Checkpoint,
        settings: Settings,
        inputs: Inputs,
        reference: Reference,
    ) -> None:
        as_stored = manifest.precision == checkpoint.stored_precision
        usual = quality.AS_STORED_GATE if as_stored else quality.GATES[manifest.precision]
        self._gate = quality.Gate(
            usual.max_kl if settings.max_kl is None else settings.max_kl,
            usual.min_agreement if settings.min_agreement is None else settings.min_agreement,
        )
        self.limits = self._gate._asdict()
        higher = "int8" if manifest.precision == "int4" and not as_stored else "fp32"
        self._cure = (
            f"Try --precision {higher}, or --samples with text like yours, or accept the loss "
            "with --max-kl and --min-agreement."
        )
        self._cases = quality.natural_cases(
            inputs, lambda: reference, manifest.network, settings.samples, held_out=True
        )
        self._logits = reference.logits(self._cases)
        items = settings.samples or samples.SAMPLES
        self._long = [
            (case, reference.last_logits(case, samples.PAST_THE_WINDOW))
            for case in _long_cases(manifest, inputs, reference, items, self._cases)
            if not manifest.network.has_encoder  # a decoder can follow only the model's own output
        ]
        # A quantized reference reads every weight anew for each token: too slow to generate with.
        options, shown = _options(manifest, 1, _SAMPLE_TOKENS), 0 if checkpoint.quantization else 3
        self._outputs = [
            (item, reference.generate(inputs.prompt(item, _PROMPT_TOKENS), options))
            for item in items[:shown]
        ]

    def checks(self, model: Model, report: Report) -> Iterator[Check]:
        backend = model.scheduler.backend
        yield from quality.compare_quality(
            backend, self._cases, self._logits, self._gate, self._cure
        )
        for case, logits in self._long:
            yield quality.compare_long_quality(backend, case, logits, self._gate, self._cure)
        tokenizer = model.processor.tokenizer
        for item, theirs in self._outputs if report.passed else ():
            (ours,) = search_ids(model, [theirs.ids], theirs.options)
            outputs = map(tokenizer.decode, (theirs.tokens, ours.token_ids))
            shown = theirs.ids if tokenizer.spec.kind == "none" else item
            report.samples.append(Sample(str(shown), *outputs))


def _long_cases(
    manifest: Manifest,
    inputs: Inputs,
    reference: Reference,
    items: Sequence[Input],
    others: list[Case],
) -> list[Case]:
    """Past eager mode's window and the bundle's, since either may have one that the other lacks."""
    reach = max(reference.reach, manifest.network.sliding_window or 0)
    case = inputs.long_case(items, reach, covered=max(len(case.target) for case in others))
    return [case] if reach and case else []


def _chat_note(model: BundleModel) -> list[str]:
    tokenizer = model.processor.tokenizer
    ends = as_list(model.bundle.manifest.generation.get("eos_token_id"))
    more = [tokenizer.codec.piece(x) or "" for x in tokenizer.structural.turn_ends if x not in ends]
    if tokenizer.spec.chat_template is None or not more:
        return []
    return [f"A chat also stops at {' or '.join(more)}, which only the tokenizer names as an end."]


def _options(manifest: Manifest, beams: int, new_tokens: int) -> dict[str, Any]:
    """The checkpoint's own defaults, made short and deterministic."""
    positions = manifest.network.target_positions
    # Naming these spares a multilingual model the need for a target language.
    named = ("forced_bos_token_id", "decoder_start_token_id")
    return {name: manifest.generation.get(name) for name in named} | {
        **{name: None for name in UNSUPPORTED if name in manifest.generation},
        "max_new_tokens": min(new_tokens, positions // 2) if positions else new_tokens,
        "num_beams": beams,
        "num_return_sequences": 1,
        "do_sample": False,
        "stop_strings": None,
    }
