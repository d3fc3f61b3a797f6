"""The real t5-small: in Tercet, in plain torch, and in other people's runtimes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import runtime
from benchmarks.engines.engine import Setup
from benchmarks.processes import converted, python_for
from benchmarks.rows import GPT2, OWN_CORPUS, T5_SMALL, TRANSLATE, read_corpus
from convert.pipeline import convert
from convert.settings import Settings
from tests.support import eager
from tests.support.docs import ROOT, blocks
from tests.support.files import tercet

pytestmark = pytest.mark.real

TEXT = "translate English to German: The house is wonderful."
TEXTS = [TRANSLATE.format(line) for line in read_corpus(OWN_CORPUS)[1:6]]


def original(name):
    auto = transformers.AutoModelForSeq2SeqLM if "t5" in name else transformers.AutoModelForCausalLM
    return auto.from_pretrained(
        name, use_kernels=False
    ), transformers.AutoTokenizer.from_pretrained(name)


def eager_texts(name, texts, **options):
    model, tokenizer = original(name)
    rows = [eager.tokens(model, tokenizer(text)["input_ids"], **options) for text in texts]
    return tokenizer.batch_decode(rows, skip_special_tokens=True)


def test_t5_small_gives_eager_modes_text_alone_and_in_a_batch(t5_small):
    expected = eager_texts(T5_SMALL, TEXTS, max_new_tokens=99)
    assert [runtime.generate(t5_small(), text) for text in TEXTS] == expected
    assert runtime.generate(t5_small(), TEXTS) == expected


def test_the_documented_torchscript_loop_in_a_process_with_only_torch(t5_small, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/t5-small-torchscript").symlink_to(t5_small(format="torchscript"))
    (code,) = [
        code for code in blocks(ROOT / "docs/formats.md", "python") if "torch.jit.load" in code
    ]
    only_torch = (
        "import sys; sys.modules.update(dict.fromkeys(['transformers', 'runtime', 'convert']))\n"
    )
    keep = "\ntorch.save([input_ids, logits_at_once, tokens], 'found.pt')"
    subprocess.run([sys.executable, "-c", only_torch + code + keep], cwd=tmp_path, check=True)
    ids, logits, tokens = torch.load(tmp_path / "found.pt")
    model, tokenizer = original(T5_SMALL)
    assert ids.tolist() == [tokenizer(TEXT)["input_ids"]]
    torch.testing.assert_close(
        logits[0], eager.logits(model, ids[0].tolist(), [0]), atol=1e-3, rtol=0
    )
    assert tokenizer.decode(tokens, skip_special_tokens=True) == eager_texts(T5_SMALL, [TEXT])[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [(T5_SMALL, "Seq2SeqLM"), (GPT2, "CausalLM")])
def test_optimum_runs_the_standard_layout(tmp_path, name, kind):
    bundle, _ = convert("auto", name, tmp_path / "bundle", Settings(layout="standard"))
    script = f"""
import json, sys, transformers, optimum.onnxruntime
loader = optimum.onnxruntime.ORTModelFor{kind}
model = loader.from_pretrained(sys.argv[1], {'file_name="model.onnx"' * (name == GPT2)})
inputs = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
rows = [model.generate(**inputs, max_new_tokens=12, num_beams=n)[0] for n in (1, 3)]
print(json.dumps([row[start:].tolist() for row in rows]))
"""
    printed = subprocess.check_output(
        [python_for("optimum"), "-c", script, bundle, TEXT], text=True
    )
    model, tokenizer = original(name)
    ids = tokenizer(TEXT)["input_ids"]
    assert json.loads(printed) == [
        eager.tokens(model, ids, max_new_tokens=12, num_beams=n) for n in (1, 3)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "without"), [(T5_SMALL, "*merged*"), (T5_SMALL, "decoder*model.onnx"), (GPT2, "none")]
)
def test_the_runtime_runs_a_folder_from_optimum(tmp_path, name, without):
    exported = converted(Setup("optimum", name, "fp32", "", 1)).folder
    folder = shutil.copytree(
        exported,
        tmp_path / "export",
        ignore=shutil.ignore_patterns(without),
        copy_function=os.symlink,
    )
    with runtime.load(folder) as model:
        for options in ({}, {"num_beams": 3, "no_repeat_ngram_size": 2}):
            assert model.generate(TEXTS[:3], max_new_tokens=12, **options) == eager_texts(
                name, TEXTS[:3], max_new_tokens=12, **options
            )
    assert tercet("parity", folder, "--source", name).status == 0


@pytest.mark.slow
def test_onnxruntime_node_runs_the_standard_layout(t5_small, tmp_path):
    # Its install script only fetches the CUDA provider; the CPU's is in the package.
    subprocess.run(
        ["npm", "install", "--ignore-scripts", "--prefix", tmp_path, "onnxruntime-node"], check=True
    )
    script = shutil.copy(Path(ROOT / "examples/translate.mjs"), tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(T5_SMALL)
    printed = subprocess.check_output(
        ["node", script, t5_small(layout="standard"), json.dumps(tokenizer(TEXT)["input_ids"])]
    )
    assert (
        tokenizer.decode(json.loads(printed), skip_special_tokens=True)
        == eager_texts(T5_SMALL, [TEXT])[0]
    )


def test_t5_small_shows_what_its_vocabulary_lacks(t5_small):
    model, template = runtime.load(t5_small()), "translate English to German: {}"
    text = "Austria opens the border."
    assert model.generate(text, template=template) == "\ufffdsterreich öffnet die Grenze."
    assert model.generate("The <extra_id_0> walks in the park.").startswith("<extra_id_0>")
    with pytest.warns(runtime.UnknownTextWarning, match="'ł', 'ę', '北', '京'"):
        (best,) = model.search("Wałęsa visited 北京.", template=template)
    assert best.unknown_tokens == 2
