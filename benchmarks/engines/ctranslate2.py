"""CTranslate2, which quantizes as it loads."""

from statistics import fmean

from benchmarks.engines.engine import BULK_BATCH, Command, Engine, Options, Setup, has_encoder

COMPUTE_TYPES = {"fp32": "float32", "fp16": "float16", "int8": "int8"}


class CTranslate2(Engine):
    def __init__(self, setup: Setup) -> None:
        import ctranslate2
        import transformers

        super().__init__(setup)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(setup.model)
        self._defaults = transformers.GenerationConfig.from_pretrained(setup.model).to_diff_dict()
        self._has_encoder = has_encoder(setup.model)
        self._batch = setup.settings.get("batch", BULK_BATCH)
        self._model = (ctranslate2.Translator if self._has_encoder else ctranslate2.Generator)(
            setup.folder,
            setup.device,
            compute_type=COMPUTE_TYPES[setup.precision],
            inter_threads=setup.settings.get("workers", 1),
            intra_threads=setup.settings.get("threads", setup.threads),
        )

    @staticmethod
    def conversion(setup: Setup, python: str) -> list[Command]:
        command = [python, "-m", "ctranslate2.converters.transformers", "--model", setup.model]
        return [[*command, "--output_dir", setup.folder, "--quantization", "float32"]]

    def generate(self, texts: list[str], options: Options) -> list[str]:
        options, tokens = self._defaults | options, self._tokens(texts)
        most = options.get("max_new_tokens") or options["max_length"] - 1
        least = options.get("min_new_tokens") or max(0, options.get("min_length", 0) - 1)
        shared = {
            "beam_size": options.get("num_beams", 1),
            "length_penalty": options.get("length_penalty", 1),
            "no_repeat_ngram_size": options.get("no_repeat_ngram_size", 0),
            "max_batch_size": self._batch,
        }
        if self._has_encoder:
            found = self._model.translate_batch(
                tokens, max_decoding_length=most, min_decoding_length=least, **shared
            )
            ids = [self._tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in found]
        else:
            found = self._model.generate_batch(
                tokens, max_length=most, min_length=least, include_prompt_in_result=False, **shared
            )
            ids = [result.sequences_ids[0] for result in found]
        return list(self._tokenizer.batch_decode(ids, skip_special_tokens=True))

    def score(self, texts: list[str], targets: list[str]) -> list[float]:
        unended = [tokens[:-1] for tokens in self._tokens(targets)]  # it adds the end token itself
        found = self._model.score_batch(self._tokens(texts), unended, max_batch_size=self._batch)
        return [fmean(result.log_probs) for result in found]

    def _tokens(self, texts: list[str]) -> list[list[str]]:
        return list(map(self._tokenizer.convert_ids_to_tokens, self._tokenizer(texts)["input_ids"]))
