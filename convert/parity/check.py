"""A whole parity check: the files as written, through the runtime, against eager mode."""

import gc
from collections.abc import Callable
from typing import Any

from convert.checkpoint.source import Checkpoint
from convert.parity import samples
from convert.parity.reference import Reference
from convert.parity.report import Check, Report
from convert.parity.tensors import compare_tensors, run_cases, scored_positions
from convert.parity.text import compare_generations, compare_tokenizer
from convert.settings import Settings
from runtime.bundle import Bundle, Manifest, Probe
from runtime.decoding.options import as_list
from runtime.loading import load_unverified
from runtime.probe import record_probe

TOLERANCE = 5e-4  # about ten times the worst rounding seen on real models
_NEW_TOKENS = 12
_PROBE_TOLERANCE = 0.02


def check_parity(
    bundle: Bundle,
    checkpoint: Checkpoint,
    settings: Settings,
    device: str,
    count: Callable[[int], object],
) -> tuple[Report, Probe]:
    manifest, tokenizer = bundle.manifest, checkpoint.tokenizer
    network, tolerance = manifest.network, settings.tolerance or TOLERANCE
    texts = settings.samples or samples.SAMPLES
    start = as_list(manifest.generation.get("decoder_start_token_id")) * network.has_encoder
    cases = samples.cases(tokenizer, texts, network, start)
    prompts = [
        samples.readable_ids(tokenizer, text, network, most=256)
        for text in settings.samples or texts[:3]
    ]

    reference = Reference(checkpoint)
    expected = [reference.tensors(case, scored_positions(case)) for case in cases]
    beams = max(2, manifest.generation.get("num_beams", 1))
    generations = {
        "greedy, alone and batched": [
            reference.generate(x, _options(manifest, 1)) for x in prompts
        ],
        f"{beams} beams": [reference.generate(prompts[0], _options(manifest, beams))],
    }
    del reference
    gc.collect()

    with load_unverified(bundle, device) as model:
        report, backend = Report(model.device, tolerance), model.engine.backend

        def add(check: Check) -> None:
            report.checks.append(check)
            count(1)

        add(compare_tokenizer(tokenizer, model.reader.tokenizer, texts))
        actual = run_cases(backend, cases)
        actual += [run_cases(backend, [case])[0] for case in cases[1:3]]
        for check in compare_tensors(expected + expected[1:3], actual, tolerance):
            add(check)
        for what, wanted in generations.items() if report.passed else ():
            check, ties = compare_generations(model, wanted, what, tolerance)
            report.ties += ties
            add(check)
        return report, record_probe(backend, *cases[2], _PROBE_TOLERANCE)


def _options(manifest: Manifest, beams: int) -> dict[str, Any]:
    """The checkpoint's own defaults, made short and deterministic."""
    positions = manifest.network.target_positions
    # Naming these spares a multilingual model the need for a target language.
    named = ("forced_bos_token_id", "decoder_start_token_id")
    return {name: manifest.generation.get(name) for name in named} | {
        "max_new_tokens": min(_NEW_TOKENS, positions // 2) if positions else _NEW_TOKENS,
        "num_beams": beams,
        "num_return_sequences": 1,
        "do_sample": False,
        "stop_strings": None,
    }
