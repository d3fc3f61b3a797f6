"""The independent reference: a transformers model that never went through a file."""

import warnings

import torch


def generate(model, ids, prefix=None, **options):
    """Each returned sequence as (new tokens, beam score or None), and the whole output."""
    ids = torch.tensor([ids])
    config = model.config
    if getattr(config, "num_decoder_layers", 0) > getattr(config, "num_layers", 0):
        options["use_cache"] = False  # transformers sizes its cache by the encoder's depth
    if prefix is not None:
        options["decoder_input_ids"] = torch.tensor([prefix])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
    start = 1 if config.is_encoder_decoder else ids.shape[1]
    rows = [row[start:].tolist() for row in output.sequences]
    if getattr(output, "sequences_scores", None) is None:
        return [(row, None) for row in rows], output
    forced = len(prefix) - 1 if prefix else 0
    lengths = (output.beam_indices >= 0).sum(1) + forced
    scores = output.sequences_scores.tolist()
    return [(row[:n], score) for row, n, score in zip(rows, lengths, scores, strict=True)], output


def tokens(model, ids, **options):
    return generate(model, ids, **options)[0][0][0]


@torch.no_grad()
def logits(model, ids, target, start=None):
    """For each token of `target`, the logits that it is chosen from, with no cache."""
    if model.config.is_encoder_decoder:
        start = model.generation_config.decoder_start_token_id if start is None else start
        decoder_ids = torch.tensor([[start, *target[:-1]]])
        source = torch.tensor([ids])
        return model(
            input_ids=source,
            attention_mask=torch.ones_like(source),
            decoder_input_ids=decoder_ids,
            use_cache=False,
        ).logits[0]
    return model(torch.tensor([ids + target[:-1]]), use_cache=False).logits[0, len(ids) - 1 :]


def log_probs(model, ids, target, start=None):
    return logits(model, ids, target, start).log_softmax(-1)[range(len(target)), target].tolist()
