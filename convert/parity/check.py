"""A whole parity check: the files as written, through the runtime, against eager mode."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import cast

from convert.checkpoint.source import Checkpoint
from convert.parity import quality, samples
from convert.parity.defaults import compare_defaults
from convert.parity.draft import compare_draft
from convert.parity.generations import compare_generations, short_options
from convert.parity.reference import Reference
from convert.parity.report import Check, Report, Sample
from convert.parity.tensors import (
    compare_chunked_encoder,
    compare_long_case,
    compare_tensors,
    run_cases,
    scored_positions,
)
from convert.parity.tokenizer import compare_tokenizer
from convert.parity.trials import Trials, trials_for
from convert.settings import Settings
from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import Manifest, Probe
from runtime.bundle.probe import Provable, record_probe
from runtime.core.errors import GraphError
from runtime.core.options import as_list
from runtime.loading import load_unverified
from runtime.model import BundleModel, Model

TOLERANCE = 5e-4  # about ten times the worst rounding seen on real models
_NEW_TOKENS = 12
_SAMPLE_TOKENS = 20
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
    source = None if manifest.tokenizer.kind == "none" else checkpoint.tokenizer
    start = as_list(manifest.generation.get("decoder_start_token_id"))
    trials = trials_for(checkpoint, source, manifest.network, settings, start)
    reference = trials.reference()
    comparison = kind(manifest, checkpoint, settings, trials, reference)
    defaults = compare_defaults(reference.model.generation_config, manifest.generation)
    del reference
    gc.collect()  # the eager model goes before the bundle comes
    with load_unverified(bundle, device) as model:
        report = Report(model.device, comparison.limits, notes=checkpoint.notes + _chat_note(model))
        items = settings.samples or samples.SAMPLES
        report.checks += compare_tokenizer(source, model.processor.tokenizer, items)
        if manifest.source.sha256:  # a folder from Optimum has defaults of Optimum's making
            report.checks.append(defaults)
        report.checks += trials.compare_features(model)
        try:
            for check in comparison.checks(model, report):
                report.checks.append(check)
                count(1)
            if manifest.network.encoder_stages and report.passed:
                limit = comparison.limits.get("tolerance", _CHUNKED_TOLERANCE)
                case = trials.cases()[0]
                report.checks.append(compare_chunked_encoder(model.scheduler.backend, case, limit))
        except GraphError as error:  # a traced graph may run only at the sizes that it saw
            report.checks.append(Check("graphs", "every size of input", "does not run", str(error)))
        if not report.passed:
            return report, None
        tolerance = _PROBE_TOLERANCES.get(manifest.precision, _LOW_PRECISION_PROBE_TOLERANCE)
        # Always from the built-in text, since the manifest must not carry the user's.
        probe, backend = trials.inputs.cases(samples.SAMPLES)[2], model.scheduler.backend
        return report, record_probe(cast(Provable, backend), probe.source, probe.target, tolerance)


class _Exactness:
    """fp32: every tensor within a tolerance, and the same tokens."""

    def __init__(
        self,
        manifest: Manifest,
        checkpoint: Checkpoint,
        settings: Settings,
        trials: Trials,
        reference: Reference,
    ) -> None:
        self._tolerance = settings.tolerance or TOLERANCE
        self.limits = {"tolerance": self._tolerance}
        self._cases = trials.cases()
        self._tensors = [reference.tensors(case, scored_positions(case)) for case in self._cases]
        self._long = [
            (case, reference.last_logits(case, len(scored_positions(case))).numpy())
            for case in trials.long_cases(reference, self._cases)
        ]
        self._draft_logits = None
        if "draft" in manifest.graphs.get("cpu", {}):
            self._draft_logits = reference.last_logits(self._cases[0], _DRAFTED_TOKENS)
        beams = max(2, manifest.generation.get("num_beams", 1))
        greedy, with_beams = (short_options(manifest, x, _NEW_TOKENS) for x in (1, beams))
        prompts = trials.prompts()
        self._search = trials.search
        self._generations = {
            "greedy, alone and batched": [reference.generate(x, greedy) for x in prompts],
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
            check, ties = compare_generations(
                partial(self._search, model), wanted, what, self._tolerance
            )
            report.ties += ties
            yield check


class _Quality:
    """Lower precisions: predictions close enough to pass the gate, and outputs to read."""

    def __init__(
        self,
        manifest: Manifest,
        checkpoint: Checkpoint,
        settings: Settings,
        trials: Trials,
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
            f"Try --precision {higher}, or --samples like your own inputs, or accept the loss "
            "with --max-kl and --min-agreement."
        )
        self._cases = trials.natural_cases(lambda: reference, held_out=True)
        self._logits = reference.logits(self._cases)
        self._long = [
            (case, reference.last_logits(case, samples.PAST_THE_WINDOW))
            for case in trials.long_cases(reference, self._cases)
            if not manifest.network.has_encoder  # a decoder can follow only the model's own output
        ]
        # A quantized reference reads every weight anew for each token: too slow to generate with.
        shown = [] if checkpoint.quantization else trials.shown_prompts()
        options, self._search = short_options(manifest, 1, _SAMPLE_TOKENS), trials.search
        self._outputs = [(label, reference.generate(x, options)) for label, x in shown]

    def checks(self, model: Model, report: Report) -> Iterator[Check]:
        backend = model.scheduler.backend
        yield from quality.compare_quality(
            backend, self._cases, self._logits, self._gate, self._cure
        )
        for case, logits in self._long:
            yield quality.compare_long_quality(backend, case, logits, self._gate, self._cure)
        tokenizer = model.processor.tokenizer
        for label, theirs in self._outputs if report.passed else ():
            (ours,) = self._search(model, [theirs.prompt], theirs.options)
            outputs = map(tokenizer.decode, (theirs.tokens, ours.token_ids))
            report.samples.append(Sample(label, *outputs))


def _chat_note(model: BundleModel) -> list[str]:
    tokenizer = model.processor.tokenizer
    ends = as_list(model.bundle.manifest.generation.get("eos_token_id"))
    more = [tokenizer.codec.piece(x) or "" for x in tokenizer.structural.turn_ends if x not in ends]
    if tokenizer.spec.chat_template is None or not more:
        return []
    return [f"A chat also stops at {' or '.join(more)}, which only the tokenizer names as an end."]
