"""Each engine behind one interface. Peers run their modules in environments of their own."""

from importlib import import_module

from benchmarks.engines.engine import Engine

ENGINES = {
    "tercet": "tercet.Tercet",
    "commit": "tercet.Commit",
    "eager": "hugging_face.Eager",
    "optimum": "hugging_face.Optimum",
    "openvino": "hugging_face.OpenVino",
    "ctranslate2": "ctranslate2.CTranslate2",
    "genai": "genai.Genai",
    "llamacpp": "llamacpp.LlamaCpp",
    "faster-whisper": "whisper.FasterWhisper",
    "eager-whisper": "whisper.EagerWhisper",
}


def engine_class(name: str) -> type[Engine]:
    module, _, kind = ENGINES[name].partition(".")
    found: type[Engine] = getattr(import_module(f"{__name__}.{module}"), kind)
    return found
