"""Stop strings."""

from collections.abc import Sequence

from runtime.text.tokenizer import Tokenizer


class StopStrings:
    """As in transformers, a stop string may begin anywhere, but must end in the newest token."""

    def __init__(self, strings: Sequence[str], tokenizer: Tokenizer) -> None:
        self._stops = [string.encode(errors="surrogatepass") for string in strings]
        self._longest = max(map(len, self._stops))
        self._tokenizer = tokenizer

    def reached(self, tokens: Sequence[int]) -> bool:
        newest, before = self._tokenizer.spelling(tokens[-1]), b""
        for index in range(len(tokens) - 2, -1, -1):
            if len(before) >= self._longest:
                break
            before = self._tokenizer.spelling(tokens[index]) + before
        text = before + newest
        return any(stop in text[max(0, len(before) - len(stop) + 1) :] for stop in self._stops)
