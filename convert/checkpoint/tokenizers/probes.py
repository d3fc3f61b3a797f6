"""Texts on which two tokenizers show any difference between them."""

from typing import Any

_SCRIPTS = (
    "The Museum opens at 09:30; entry costs $12.50, or 1234567 points.",
    "Österreich öffnet die Grenze. Wałęsa, İstanbul, Ærø, Việt Nam, naïve café",
    "Привет, мир! Καλημέρα κόσμε. Բարեւ გამარჯობა",
    "مرحبا بالعالم שלום עולם سلام می\u200cخواهم",
    "नमस्ते दुनिया বাংলা தமிழ் สวัสดีครับ ሰላም",
    "怎么登上火星？今天天气很好。鷺 𠮷",
    "こんにちは、カタカナとｶﾀｶﾅ。안녕하세요, 세계",
    "🙂 👩\u200d🔬 🇳🇴 ∑ ½ ™ ﬁn Ⅳ ＡＢＣ cafe\u0301",
)
_SPELLINGS = (
    "",
    " ",
    "  two  spaces,\ta tab\nand a line break ",
    "one\r\n\r\ntwo\u00a0three\u3000four\u200bfive\n",
    "Don't stop , it 's fine . 3.14 != 2,718",
    "def f(x):\n    return {'a': x ** 2}  # <b>CamelCase_name</b>",
)
_SAMPLED_TOKENS = 1200
_TOKENS_IN_A_TEXT = 12


def probe_texts(tokenizer: Any) -> list[str]:
    return [*_SCRIPTS, *_SPELLINGS, *vocabulary_texts(tokenizer)]


def vocabulary_ids(tokenizer: Any) -> list[list[int]]:
    """Runs of ordinary tokens from all over the vocabulary, whatever its language."""
    special = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids}
    ids = sorted(set(tokenizer.get_vocab().values()) - special)
    ids = ids[:: max(1, len(ids) // _SAMPLED_TOKENS)]
    count = -(-len(ids) // _TOKENS_IN_A_TEXT)
    return [ids[start::count] for start in range(count)]


def vocabulary_texts(tokenizer: Any) -> list[str]:
    return [tokenizer.decode(ids) for ids in vocabulary_ids(tokenizer)]
