"""onnxruntime-genai."""

from pathlib import Path

from benchmarks.engines.engine import Command, Engine, Options, Setup


class Genai(Engine):
    def __init__(self, setup: Setup) -> None:
        import onnxruntime_genai

        super().__init__(setup)
        config = onnxruntime_genai.Config(setup.folder)
        session = f'{{"session_options": {{"intra_op_num_threads": {setup.threads}}}}}'
        config.overlay(f'{{"model": {{"decoder": {session}}}}}')
        self._genai = onnxruntime_genai
        self._model = onnxruntime_genai.Model(config)
        self._tokenizer = onnxruntime_genai.Tokenizer(self._model)

    @staticmethod
    def conversion(setup: Setup, python: str) -> list[Command]:
        source = "-i" if Path(setup.model).is_dir() else "-m"
        command = [python, "-m", "onnxruntime_genai.models.builder", source, setup.model]
        command += ["-o", setup.folder, "-e", "cpu", "-p", setup.precision]
        return [[*command, "-c", f"{setup.folder}.cache", "--extra_options", "hf_token=false"]]

    def generate(self, texts: list[str], options: Options) -> list[str]:
        return [self._complete(text, options) for text in texts]

    def _complete(self, text: str, options: Options) -> str:
        ids = self._tokenizer.encode(text)
        search = self._genai.GeneratorParams(self._model)
        search.set_search_options(
            do_sample=False,
            max_length=len(ids) + options["max_new_tokens"],
            min_length=len(ids) + options.get("min_new_tokens", 0),
        )
        generator = self._genai.Generator(self._model, search)
        generator.append_tokens(ids)
        while not generator.is_done():
            generator.generate_next_token()
        return str(self._tokenizer.decode(generator.get_sequence(0)[len(ids) :]))
