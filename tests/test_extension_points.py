"""What later features build on: features as a source, stateful logits processors, and events."""

import numpy as np
import onnx.parser
import pytest
import torch

from runtime.bundle.folder import Bundle
from runtime.core.request import Features
from runtime.loading import load_unverified
from runtime.scheduler import calls
from runtime.scheduler.events import FinishEvent, TokenEvent
from tests.support import eager
from tests.support.files import copy_of
from tests.support.spies import record_passes

pytestmark = pytest.mark.usefixtures("speculating")

PASS_THROUGH = """
<ir_version: 10, opset_import: ["": 17]>
encoder (float[batch, frames, width] input_features) => (float[b, f, w] last_hidden_state) {
    last_hidden_state = Identity(input_features)
}
"""


@pytest.mark.parametrize("settings", [{}, {"layout": "standard"}])
def test_an_encoder_may_take_features_in_place_of_token_ids(tiny, tmp_path, settings):
    """The features are eager mode's encoder output, and the encoder graph passes them on."""
    subject = tiny("bart", **settings)
    bundle = Bundle.open(copy_of(subject.bundle, tmp_path))
    onnx.save(onnx.parser.parse_model(PASS_THROUGH), bundle.graph("cpu", "encoder"))
    model, inputs = load_unverified(bundle, "cpu"), [subject.ids(9, seed) for seed in range(3)]
    jobs = model._jobs(inputs, {"max_new_tokens": 12}, scored=False)
    for job, ids in zip(jobs, inputs, strict=True):
        with torch.no_grad():
            hidden = subject.eager.get_encoder()(torch.tensor([ids])).last_hidden_state[0]
        job.request.source = []
        job.request.features = Features({"input_features": hidden.numpy()}, len(ids))
    found = [best.token_ids for (best,) in calls.run(model.scheduler, jobs)]
    assert found == [eager.tokens(subject.eager, ids, max_new_tokens=12) for ids in inputs]


class RunningSum:
    """A small grammar: modulo 3, a token must be one more than the sum of those before it."""

    def start(self):
        return 0

    def advance(self, state, token):
        return (state + token) % 3

    def process(self, state, logits):
        return np.where(np.arange(len(logits)) % 3 == (state + 1) % 3, logits, -np.inf)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_processors_state_forks_with_beams_and_proposals(tiny, monkeypatch, beams):
    subject, options = tiny("qwen2"), {"num_beams": beams, "max_new_tokens": 40}
    ids, size = subject.ids(5), subject.eager.config.vocab_size
    options["eos_token_id"] = None

    def allowed(_, so_far):
        return list(range((int(so_far[len(ids) :].sum()) + 1) % 3, size, 3))

    expected = eager.tokens(subject.eager, ids, prefix_allowed_tokens_fn=allowed, **options)
    passes = record_passes(monkeypatch)
    (job,) = subject.model._jobs([ids], options, scored=False)
    job.request.stateful_processors = [RunningSum()]
    ((best,),) = calls.run(subject.model.scheduler, [job])
    assert best.token_ids == expected
    assert max(x.scored for x in passes) > 2 * beams


def test_a_stream_is_an_event_for_each_token_and_one_for_the_end(tiny):
    model, options = tiny("t5-v1.1").model, {"max_new_tokens": 20}
    job = model._stream_job("The ferry", options)
    *tokens, end = calls.events(model.scheduler, job, model.processor.tokenizer)
    assert ({type(event) for event in tokens}, type(end)) == ({TokenEvent}, FinishEvent)
    assert [end.hypothesis] == model.search("The ferry", scored=False, **options)
    assert [event.token_id for event in tokens] == end.hypothesis.token_ids
    assert "".join(event.text for event in [*tokens, end]) == end.hypothesis.text
