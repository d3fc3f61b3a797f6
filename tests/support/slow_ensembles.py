"""The ensemble rules straight from their maths, on eager models: dense, and with no cache."""

import math
import re
from functools import cached_property

import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import eager

END = "end"
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Member:
    def __init__(self, model, tokenizer, weight=1.0, template="{}"):
        self.model, self.tokenizer, self.weight, self.template = model, tokenizer, weight, template
        self.end = model.generation_config.eos_token_id
        self.byte_level = "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)

    def logits(self, prompt, tokens, penalty=1.0):
        ids = self.tokenizer(self.template.format(prompt))["input_ids"]
        logits = eager.logits(self.model, ids, [*tokens, 0])[-1].double()
        has_encoder = self.model.config.is_encoder_decoder
        start = [self.model.generation_config.decoder_start_token_id] if has_encoder else ids
        for token in {*start, *tokens}:
            logits[token] *= penalty if logits[token] < 0 else 1 / penalty
        return logits

    @cached_property
    def keys(self):
        """What each token stands for: bytes, or for a special token its name."""
        special = {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}

        def key(token, piece):
            if token == self.end:
                return END
            if piece is None or token in special:
                return piece or f"padding {id(self)} {token}"
            if self.byte_level:
                return bytes(_BYTE_OF[character] for character in piece)
            if re.fullmatch("<0x..>", piece):
                return bytes.fromhex(piece[3:5])
            return piece.replace("▁", " ").encode()

        pieces = self.tokenizer.convert_ids_to_tokens(list(range(self.model.config.vocab_size)))
        return [key(token, piece) for token, piece in enumerate(pieces)]

    @cached_property
    def ids(self):
        return {key: token for token, key in enumerate(self.keys)}  # fallback bytes come first

    def text(self, tokens):
        return b"".join(self.keys[token] for token in tokens if isinstance(self.keys[token], bytes))

    def spell(self, text):
        """Some text that follows other text, in this member's tokens."""
        string = text.decode(errors="replace")
        for lead, rest in (("", string), ("", string.removeprefix(" ")), ("\n", string)):
            whole, before = (self.encode(x) for x in (lead + rest, lead))
            if self.text(whole[len(before) :]) == text:
                return whole[len(before) :]
        tokens = []
        while text:
            size = max((n for n in range(len(text) + 1) if text[:n] in self.ids), default=0)
            if not size:
                return []
            tokens, text = [*tokens, self.ids[text[:size]]], text[size:]
        return tokens

    def encode(self, string):
        return self.tokenizer(string, add_special_tokens=False)["input_ids"]

    def spell_key(self, key):
        return (
            [self.ids[key]]
            if key in self.ids
            else self.spell(key)
            if isinstance(key, bytes)
            else []
        )

    def follow(self, leader, tokens):
        if self.keys[: len(self.tokenizer)] == leader.keys[: len(leader.tokenizer)]:
            return tokens
        text = leader.text(tokens)
        unfinished = re.search(
            rb"([\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z", text
        )
        tail = (
            unfinished[0]
            if unfinished and (unfinished[0] + b"\x80").decode(errors="replace").count("\ufffd") < 2
            else b""
        )
        whole = text[: len(text) - len(tail)].decode(errors="replace")
        spelt = (
            self.encode(whole)
            if self.model.config.is_encoder_decoder
            else self.spell(whole.encode())
        )
        return spelt + self.spell(tail)


def all_logits(members, prompt, tokens, penalty=1.0):
    return [member.logits(prompt, member.follow(members[0], tokens), penalty) for member in members]


def shares(members):
    return [member.weight / sum(other.weight for other in members) for member in members]


def shared_log_probs(members, method, prompt, tokens, penalty=1.0):
    log_probs = [member.logits(prompt, tokens, penalty).log_softmax(0) for member in members]
    size, weighted = min(map(len, log_probs)), list(zip(shares(members), log_probs, strict=True))
    if method == "mean":
        return sum(weight * x[:size].exp() for weight, x in weighted).log().log_softmax(0)
    return sum(weight * x[:size] for weight, x in weighted).log_softmax(0)


def union_chances(members, prompt, tokens, penalty=1.0):
    """The chance of each candidate, by its spelling in the leader's tokens."""
    logits = all_logits(members, prompt, tokens, penalty)
    proposed = [
        {member.keys[token]: token for token in own.topk(10).indices.flip(0).tolist()}
        for member, own in zip(members, logits, strict=True)
    ]
    spelt = [
        {key: [own[key]] if key in own else member.spell_key(key) for x in proposed for key in x}
        for member, own in zip(members, proposed, strict=True)
    ]
    keys, total = [key for key, tokens in spelt[0].items() if tokens], 0
    for weight, own, spelling in zip(shares(members), logits, spelt, strict=True):
        values = [own[spelling[key][0]] if spelling[key] else -math.inf for key in keys]
        total += weight * torch.tensor(values).softmax(0)
    return {tuple(spelt[0][key]): float(chance) for key, chance in zip(keys, total, strict=True)}


class DenseDeepen:
    def __init__(self, members, steps=5, learning_rate=0.15):
        self.members, self.steps, self.learning_rate, self.matrices = (
            members,
            steps,
            learning_rate,
            [],
        )
        anchors = [key for key in members[0].ids if all(key in member.ids for member in members)]
        for member in members:
            decoder = (
                member.model.get_decoder()
                if member.model.config.is_encoder_decoder
                else member.model
            )
            table = torch.nn.functional.normalize(
                decoder.get_input_embeddings().weight.detach(), dim=1
            )
            matrix = table @ table[[member.ids[key] for key in anchors]].T
            for rows in matrix.split(1024):
                rows.copy_((100 * rows / rows.norm(dim=1, keepdim=True)).softmax(1))
            self.matrices.append(matrix)

    def logits(self, prompt, tokens):
        logits = [x.float() for x in all_logits(self.members, prompt, tokens)]
        if logits[0].argmax() == self.members[0].end:
            return logits[0]
        weighted = zip(shares(self.members), logits, self.matrices, strict=True)
        target = sum(weight * own.softmax(0) @ matrix for weight, own, matrix in weighted)
        z = logits[0].clone().requires_grad_()
        optimizer, rate = torch.optim.AdamW([z], weight_decay=0.01, eps=1e-8), self.learning_rate
        for step in range(self.steps):
            optimizer.param_groups[0]["lr"] = rate / 4 + 3 * rate / 8 * (
                1 + math.cos(math.pi * step / 10)
            )
            optimizer.zero_grad()
            (target * (target.log() - (z.softmax(0) @ self.matrices[0]).log())).mean().backward()
            optimizer.step()
        return z.detach()


def greedy(members, method, prompt, count, penalty=1.0):
    """`method` is a name, or a `DenseDeepen`."""
    tokens = []
    while len(tokens) < count and members[0].end not in tokens:
        if method == "union":
            chances = union_chances(members, prompt, tokens, penalty)
            tokens += max(chances, key=chances.get)
        elif isinstance(method, DenseDeepen):
            tokens.append(int(method.logits(prompt, tokens).argmax()))
        else:
            tokens.append(int(shared_log_probs(members, method, prompt, tokens, penalty).argmax()))
    return tokens[:count]
