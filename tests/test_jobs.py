"""`tercet generate --input`: files as people save them, bad records, and resuming."""

import csv
import io
import json
import os
import subprocess
import sys
import time

import pytest

from runtime.jobs import output
from runtime.jobs.formats import lines as text_lines
from tests.support.files import tercet

TEXTS = ["The ferry, at seven", 'She said "no"; he left', "火星 café", "Prices rose"]
SHORT = ("--max-new-tokens", 5)


@pytest.fixture
def subject(tiny):
    return tiny("t5-v1.1")


@pytest.fixture
def job(subject, tmp_path):
    def run(name, content, *flags, bundle=None):
        source, target = tmp_path / name, tmp_path / f"out-{name}"
        if content is not None:
            source.write_bytes(content if isinstance(content, bytes) else content.encode())
        outcome = tercet(
            "generate",
            bundle or subject.bundle,
            "--input",
            source,
            "--output",
            target,
            *SHORT,
            *flags,
        )
        return outcome, target.read_bytes().decode(
            "utf-8-sig", "surrogateescape"
        ) if target.exists() else None

    return run


@pytest.fixture
def expected(subject):
    return subject.model.generate(TEXTS, max_new_tokens=5)


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("encoding", "ending", "flags"),
    [
        ("utf-8", "\n", ()),
        ("utf-8-sig", "\r\n", ()),
        ("utf-8", "\r", ()),
        ("utf-16", "\r\n", ("--encoding", "utf-16")),
    ],
)
def test_text_lines_stay_aligned(job, expected, encoding, ending, flags):
    outcome, written = job(
        "in.txt", ending.join([*TEXTS[:2], "", "  ", *TEXTS[2:]]).encode(encoding), *flags
    )
    assert outcome.status == 0
    assert written.split("\n") == [*expected[:2], "", "", *expected[2:], ""]


def test_standard_input_to_standard_output(subject, expected):
    assert (
        tercet("generate", subject.bundle, *SHORT, stdin="\n".join(TEXTS).encode()).out.splitlines()
        == expected
    )


def test_an_output_with_line_breaks_takes_one_line(tiny, job):
    _, written = job("in.txt", "a\nb\n", "--target-prefix", "x\ny", bundle=tiny("gpt2").bundle)
    assert [line[:4] for line in written.splitlines()] == ["x\\ny"] * 2


@pytest.mark.parametrize(
    ("dialect", "before", "encoding"),
    [
        ({}, "", "utf-8"),
        ({"delimiter": ";"}, "", "utf-8-sig"),
        ({"delimiter": ";"}, "sep=;\r\n", "utf-8"),
        ({"delimiter": "\t", "lineterminator": "\n"}, "\n", "utf-8"),
        ({"quoting": csv.QUOTE_ALL}, ",,\r\n", "utf-8-sig"),
    ],
)
def test_csv_keeps_its_other_columns(job, expected, dialect, before, encoding):
    rows = [[f"00{index}", text, "two\r\nlines"] for index, text in enumerate(TEXTS)] + [
        ["9", "", "-5"]
    ]
    outcome, written = job(
        "in.csv", (before + as_csv([["id", "Text ", "note"], *rows], **dialect)).encode(encoding)
    )
    header, *found = csv.reader(
        io.StringIO(written, newline=""), delimiter=dialect.get("delimiter", ",")
    )
    assert outcome.status == 0
    added = ("", "_finish_reason", "_truncated", "_error", "_unknown_tokens")
    assert header[3:] == [f"output{suffix}" for suffix in added]
    assert [row[:3] for row in found] == rows
    assert [row[3].removeprefix("'") for row in found] == [*expected, ""]
    assert found[0][4:] == ["length", "false", "", "0"]


def test_a_models_text_is_never_a_spreadsheet_formula(tiny, job):
    _, written = job(
        "in.csv", "text\na\n", "--target-prefix", "=SUM(1)", bundle=tiny("gpt2").bundle
    )
    assert next(csv.DictReader(io.StringIO(written)))["output"].startswith("'=SUM(1)")


def test_jsonl_keeps_its_other_values_and_marks_bad_records(job, expected):
    lines = [
        f'{{"id": 12345678901234567890.10, "text": {json.dumps(TEXTS[0])}}}',
        "",
        "{broken",
        json.dumps({"id": 4}),
        json.dumps({"text": "road " * 9000}),
        json.dumps({"text": 5}),
        json.dumps(TEXTS[2]),
    ]
    outcome, written = job("in.jsonl", "\r\n".join(lines).encode("utf-8-sig"))
    rows = [json.loads(line) if line else None for line in written.splitlines()]
    assert outcome.status == 1
    assert [line.split(":")[0] for line in outcome.err.splitlines()[:4]] == [
        f"line {n}" for n in (3, 4, 5, 6)
    ]
    assert "12345678901234567890.10" in written
    assert [row and row["output"] for row in rows] == [expected[0], *[None] * 5, expected[2]]
    assert all(row["output_error"] for row in rows[2:6])
    assert rows[3]["id"] == 4


def test_each_jsonl_row_keeps_its_keys_and_fails_alone(job, expected):
    rows = [
        {"id": 1},
        {"id": 2, "text": TEXTS[0], "price": float("nan"), "more": {"a": [float("-inf"), "}"]}},
        {"id": 3, "text": float("nan")},
        {"id": 4, "text": TEXTS[3], "cut emoji": "\ud83d"},
        {"id": 5, "text": "\ud83d"},
        {"id": 6, "text": TEXTS[0], "output": "mine"},
    ]
    outcome, written = job("in.jsonl", "\n".join(map(json.dumps, rows)))
    found = [json.loads(line) for line in written.splitlines()]
    assert outcome.status == 1
    for row, result in zip(rows, found, strict=True):
        assert json.dumps({key: result[key] for key in row}) == json.dumps(row)
    assert [x["output"] for x in found] == [None, expected[0], None, expected[3], None, "mine"]
    assert [x["id"] for x in found if x["output_error"]] == [1, 5, 6]


def test_rows_count_unknown_tokens_and_one_warning_names_the_characters(job):
    texts = ["the road", "Wałęsa", *["北 the"] * 600]
    outcome, written = job("in.jsonl", "\n".join(map(json.dumps, texts)))
    counts = [json.loads(line)["output_unknown_tokens"] for line in written.splitlines()]
    assert (outcome.status, counts[:3]) == (0, [0, 1, 1])
    assert outcome.err.count("warning:") == 1
    assert "'ł', 'ę', '北'" in outcome.err


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.txt", "The ferry\r\n\r\nPrices\r\n".encode("utf-16"), ("--encoding", "utf-16")),
        ("in.jsonl", b'{"text": "The ferry", "output": NaN}\n{"text": "Prices"}', ()),
        ("in.csv", b"id;body\n1;The ferry\n2;Prices\n", ("--field", "body")),
    ],
)
def test_samples_and_bench_read_files_as_jobs_do(tiny, tmp_path, name, content, flags):
    subject = tiny("llama", precision="fp16")
    (tmp_path / name).write_bytes(content)
    gate = ("--min-agreement", 0, "--json")
    outcome = tercet("parity", subject.bundle, "--samples", tmp_path / name, *gate, *flags)
    assert [x["input"] for x in json.loads(outcome.out)["samples"]] == ["The ferry", "Prices"]
    assert tercet("bench", subject.bundle, "--input", tmp_path / name, *SHORT, *flags).status == 0


def test_samples_may_be_chats_or_ids_and_a_bad_one_is_named(tiny, tmp_path):
    rows = [{"text": [{"role": "user", "content": "Hello"}]}, {"text": [5, 6, 7]}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ("parity", tiny("llama").bundle, "--samples", tmp_path / "in.jsonl")
    assert tercet(*command).status == 0
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n{broken')
    assert "in.jsonl, line 2" in tercet(*command).err


def test_rows_say_when_they_were_truncated_and_can_hold_several_outputs(job):
    _, written = job(
        "in.jsonl",
        json.dumps({"text": "road " * 99}),
        "--truncate",
        "--max-input-tokens",
        9,
        "--num-beams",
        2,
        "--num-return-sequences",
        2,
    )
    row = json.loads(written)
    assert (row["output_truncated"], row["output_finish_reason"], len(row["output"])) == (
        True,
        ["length"] * 2,
        2,
    )


def test_a_huge_or_undecodable_line_fails_alone(job, expected, monkeypatch):
    monkeypatch.setattr(text_lines, "_LONGEST_LINE", 100)
    lines = [b"x" * 101, b"y" * 950, "café".encode("cp1252"), TEXTS[0].encode()]
    outcome, written = job("in.txt", b"\r\n".join(lines))
    assert outcome.status == 1
    assert [line[:7] for line in written.splitlines()[:3]] == ["[error:"] * 3
    assert written.splitlines()[3:] == expected[:1]
    assert "line 3: The record is not UTF-8" in outcome.err


@pytest.mark.parametrize(
    ("name", "content", "flags", "named"),
    [
        ("in.txt", "a\nb".encode("utf-16"), (), "--encoding utf-16"),
        ("in.txt", "a", ("--num-beams", 0), "num_beams"),
        ("in.txt", None, (), "No such file"),
        ("in.xlsx", "PK", (), "not .xlsx"),
        ("in.csv", "id,sentence\n1,a\n", (), "'sentence'"),
        ("in.csv", "My title\n\nid,text\n1,a\n", (), "My title"),
        ("in.csv", "text,output\na,b\n", (), "--output-field"),
        ("in.csv", 'id,text\n1,"a\n2,b\n', (), "Line 2 opens a quote"),
        ("in.jsonl", '{"prompt": "a"}\n{"prompt": "b"}', (), "--field"),
        ("in.jsonl", '{"text": "a", "output": "b"}', (), "--output-field"),
        ("in.txt", "version https://git-lfs.github.com/spec/v1\n", (), "git lfs pull"),
    ],
)
def test_a_file_that_cannot_be_read_is_a_message_and_no_output(job, name, content, flags, named):
    outcome, written = job(name, content, *flags)
    assert (outcome.status, named in outcome.err, written) == (2, True, None)


def test_it_never_overwrites_its_input_or_an_unrelated_file(subject, job, tmp_path):
    (tmp_path / "out-in.txt").write_text("mine")
    outcome, written = job("in.txt", "a\n")
    assert (outcome.status, written) == (2, "mine")
    os.link(tmp_path / "in.txt", tmp_path / "alias.txt")
    same = tercet(
        "generate",
        subject.bundle,
        "--input",
        tmp_path / "in.txt",
        "--output",
        tmp_path / "alias.txt",
    )
    assert (same.status, "is the input" in same.err, (tmp_path / "in.txt").read_text()) == (
        2,
        True,
        "a\n",
    )


def test_it_continues_only_its_own_unchanged_file(tiny, job, tmp_path):
    content = "a\n" + "road " * 9000 + "\n"
    first, written = job("in.txt", content)
    again, unchanged = job("in.txt", content)
    assert (first.status, again.status, unchanged) == (1, 1, written)
    for arguments, named in (
        ((content + "b\n",), "another input"),
        ((content, "--num-beams", 2), "another set of options"),
    ):
        outcome, unchanged = job("in.txt", *arguments)
        assert (outcome.status, named in outcome.err, unchanged) == (2, True, written)
    assert "another bundle" in job("in.txt", content, bundle=tiny("t5-v1.1", seed=1).bundle)[0].err
    for edited in (written + "my note\n", "x" + written[1:]):
        (tmp_path / "out-in.txt").write_text(edited, encoding="utf-8")
        outcome, unchanged = job("in.txt", content)
        assert ("has changed" in outcome.err, unchanged) == (True, edited)


def test_standard_input_resumes_past_a_half_written_block(subject, tmp_path, monkeypatch):
    lines = "".join(f"road {index}\n" for index in range(1200)).encode()
    command, calls, sync = (
        ("generate", subject.bundle, *SHORT, "--output", tmp_path / "out.txt"),
        [],
        os.fsync,
    )

    def full_disk(descriptor):
        calls.append(descriptor)
        if len(calls) == 5:  # the second block's rows are written, but not yet counted
            raise OSError("No space left on device")
        sync(descriptor)

    monkeypatch.setattr(output.os, "fsync", full_disk)
    assert tercet(*command, stdin=lines).status == 2
    assert "another input" in tercet(*command, stdin=b"x" + lines).err
    assert "Resuming after 512" in tercet(*command, stdin=lines).err
    assert (tmp_path / "out.txt").read_text(encoding="utf-8") == tercet(
        *command[:-2], stdin=lines
    ).out


def test_a_file_that_breaks_off_keeps_the_blocks_before_that(job):
    content = "".join(f"road {index}\n" for index in range(2000)).encode("utf-16") + b"\0"
    outcome, written = job("in.txt", content, "--encoding", "utf-16")
    assert (outcome.status, "not utf-16" in outcome.err) == (2, True)
    assert written.count("\n") == 3 * 512


def test_a_20000_line_job_killed_three_times_ends_with_the_same_file(subject, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text(
        as_csv([["id", "text"], *([n, f"{TEXTS[n % 4]} {n}"] for n in range(20_000))]),
        encoding="utf-8",
    )

    def command(name):
        flags = ["--input", source, "--output", tmp_path / name, *SHORT, "--threads", 1]
        return [sys.executable, "-m", "runtime", "generate", *map(str, [subject.bundle, *flags])]

    subprocess.run(command("whole.csv"), check=True)
    whole, killed = (tmp_path / "whole.csv").read_bytes(), tmp_path / "killed.csv"
    for share in (0.1, 0.4, 0.7):
        with subprocess.Popen(command(killed.name)) as process:
            while process.poll() is None and not (
                killed.exists() and killed.stat().st_size > share * len(whole)
            ):
                time.sleep(0.001)
            process.kill()
        assert killed.stat().st_size < len(whole)
    subprocess.run(command(killed.name), check=True)
    assert killed.read_bytes() == whole
    assert whole.count(b"\n") == 20_001


def test_the_job_runs_on_a_local_ray_cluster(subject, tmp_path):
    script = """
import json, sys, ray
from runtime.ray_data import generate_dataset
ray.init(address="local", num_cpus=3, include_dashboard=False,
         object_store_memory=200_000_000, log_to_driver=False)
texts = enumerate(json.load(sys.stdin))
dataset = ray.data.from_items([{"id": n, "text": text} for n, text in texts])
rows = generate_dataset(dataset, sys.argv[1], workers=2, max_new_tokens=5).sort("id").take_all()
print("\\n" + json.dumps(rows))
"""
    # With these Ray stays on loopback. With no cluster file, it would ask cloud metadata servers.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    local = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "HOME": str(tmp_path),
    }
    texts = [*TEXTS, "", "road " * 9000]
    run = subprocess.run(
        [sys.executable, "-c", script, subject.bundle],
        input=json.dumps(texts),
        env=os.environ | local,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr[-2000:]
    rows = json.loads(next(line for line in run.stdout.splitlines() if line.startswith("[{")))
    assert [row["output"] for row in rows] == [
        *subject.model.generate(TEXTS, max_new_tokens=5),
        None,
        None,
    ]
    assert [bool(row["output_error"]) for row in rows] == [False] * 5 + [True]


def test_the_question_scoring_example(tiny, tmp_path):
    bundles = [tiny(kind).bundle for kind in ("gpt2", "llama")]
    said = tiny("gpt2").model.generate(
        "Question: why?\nAnswer:", max_new_tokens=16, stop_strings=["\n"]
    )
    rows = [
        {"question": "why", "answer": ["no", said.split("\n")[0].upper()]},
        {"question": "who", "answer": "nobody"},
    ]
    (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    printed = subprocess.check_output(
        [
            sys.executable,
            "examples/score_questions.py",
            tmp_path / "q.jsonl",
            *bundles,
            "--shots",
            "0",
        ],
        text=True,
    )
    assert "(1 of 2)" in printed.splitlines()[0]
    assert printed.splitlines()[2].startswith("ensemble, union")


def test_csv_typed_with_a_space_after_each_comma(job, expected):
    outcome, written = job("in.csv", f'id, text\n1, "{TEXTS[0]}"\n')
    row = next(csv.DictReader(io.StringIO(written)))
    assert (outcome.status, row["text"], row["output"]) == (0, TEXTS[0], expected[0])
