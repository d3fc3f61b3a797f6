"""A whole parity check: the files as written, through the runtime, against eager mode."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

from convert.checkpoint.source import Checkpoint
from convert.parity import quality, samples
from convert.parity.reference import Reference
from convert.parity.report import Check, Report, Sample
from convert.parity.tensors import compare_tensors, run_cases, scored_positions
from convert.parity.text import compare_generations, compare_tokenizer, search_ids
from convert.settings import Settings
from runtime.bundle import Bundle, Manifest, Probe
from runtime.decoding.options import as_list
from runtime.errors import GraphError
from runtime.loading import load_unverified
from runtime.model import Model
from runtime.probe import record_probe

TOLERANCE = 5e-4  # about ten times the worst rounding seen on real models
_NEW_TOKENS = 12
_SAMPLE_TOKENS = 20
# In log-probability. Another device rounds a low precision in other places than the CPU does.
_PROBE_TOLERANCES = {"fp32": 0.02}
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
    comparison = kind(manifest, checkpoint, settings, Reference(checkpoint))
    gc.collect()  # the eager model goes before the bundle comes
    with load_unverified(bundle, device) as model:
        report = Report(model.device, comparison.limits)
        texts = settings.samples or samples.SAMPLES
        report.checks.append(compare_tokenizer(checkpoint.tokenizer, model.reader.tokenizer, texts))
        try:
            for check in comparison.checks(model, report):
                report.checks.append(check)
                count(1)
        except GraphError as error:  # a traced graph may run only at the sizes that it saw
            report.checks.append(Check("graphs", "every size of input", "does not run", str(error)))
        if not report.passed:
            return report, None
        tolerance = _PROBE_TOLERANCES.get(manifest.precision, _LOW_PRECISION_PROBE_TOLERANCE)
        # Always from the built-in text, since the manifest must not carry the user's.
        probe = _cases(manifest, checkpoint, samples.SAMPLES)[2]
        return report, record_probe(model.engine.backend, *probe, tolerance)


class _Exactness:
    """fp32: every tensor within a tolerance, and the same tokens."""

    def __init__(
        self, manifest: Manifest, checkpoint: Checkpoint, settings: Settings, reference: Reference
    ) -> None:
        texts = settings.samples or samples.SAMPLES
        self._tolerance = settings.tolerance or TOLERANCE
        self.limits = {"tolerance": self._tolerance}
        self._cases = _cases(manifest, checkpoint, texts)
        self._tensors = [reference.tensors(case, scored_positions(case)) for case in self._cases]
        prompts = _prompts(manifest, checkpoint, settings.samples or texts[:2])
        beams = max(2, manifest.generation.get("num_beams", 1))
        greedy, with_beams = (_options(manifest, count, _NEW_TOKENS) for count in (1, beams))
        self._generations = {
            "greedy, alone and batched": [reference.generate(ids, greedy) for ids in prompts],
            f"{beams} beams": [reference.generate(prompts[0], with_beams)],
        }

    def checks(self, model: Model, report: Report) -> Iterator[Check]:
        backend, alone = model.engine.backend, slice(1, 3)
        actual = run_cases(backend, self._cases)
        actual += [run_cases(backend, [case])[0] for case in self._cases[alone]]
        yield from compare_tensors(self._tensors + self._tensors[alone], actual, self._tolerance)
        for what, wanted in self._generations.items() if report.passed else ():
            check, ties = compare_generations(model, wanted, what, self._tolerance)
            report.ties += ties
            yield check


class _Quality:
    """Lower precisions: predictions close enough to pass the gate, and outputs to read."""

    def __init__(
        self, manifest: Manifest, checkpoint: Checkpoint, settings: Settings, reference: Reference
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
            checkpoint, lambda: reference, manifest.network, settings.samples, held_out=True
        )
        self._logits = reference.logits(self._cases)
        # A quantized reference reads every weight anew for each token: too slow to generate with.
        texts = () if checkpoint.quantization else (settings.samples or samples.SAMPLES)[:3]
        options = _options(manifest, 1, _SAMPLE_TOKENS)
        prompts = zip(texts, _prompts(manifest, checkpoint, texts), strict=True)
        self._outputs = {text: reference.generate(ids, options) for text, ids in prompts}

    def checks(self, model: Model, report: Report) -> Iterator[Check]:
        backend = model.engine.backend
        yield from quality.compare_quality(
            backend, self._cases, self._logits, self._gate, self._cure
        )
        for text, theirs in self._outputs.items() if report.passed else ():
            (ours,) = search_ids(model, [theirs.ids], theirs.options)
            decode = model.reader.tokenizer.decode
            report.samples.append(Sample(text, decode(theirs.tokens), decode(ours.token_ids)))


def _cases(
    manifest: Manifest, checkpoint: Checkpoint, texts: tuple[str, ...]
) -> list[samples.Case]:
    network = manifest.network
    start = as_list(manifest.generation.get("decoder_start_token_id")) * network.has_encoder
    return samples.cases(checkpoint.tokenizer, texts, network, start)


def _prompts(manifest: Manifest, checkpoint: Checkpoint, texts: tuple[str, ...]) -> list[list[int]]:
    return [
        samples.readable_ids(checkpoint.tokenizer, text, manifest.network, 256) for text in texts
    ]


def _options(manifest: Manifest, beams: int, new_tokens: int) -> dict[str, Any]:
    """The checkpoint's own defaults, made short and deterministic."""
    positions = manifest.network.target_positions
    # Naming these spares a multilingual model the need for a target language.
    named = ("forced_bos_token_id", "decoder_start_token_id")
    return {name: manifest.generation.get(name) for name in named} | {
        "max_new_tokens": min(new_tokens, positions // 2) if positions else new_tokens,
        "num_beams": beams,
        "num_return_sequences": 1,
        "do_sample": False,
        "stop_strings": None,
    }
