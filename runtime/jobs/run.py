"""Taking records through a model a block at a time."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import xxhash

from runtime.core.errors import InputError, TercetError
from runtime.jobs.formats.records import Format, Outcome, Record
from runtime.jobs.output import Output
from runtime.model import Model

BLOCK_RECORDS = 512  # enough to sort into full batches; a kill loses at most one block's work
_BLOCK_CHARACTERS = 1 << 18


def run_job(
    model: Model,
    source: Format,
    output: Output,
    options: Mapping[str, Any],
    report: Callable[[Record, Outcome], None],
    block_records: int = BLOCK_RECORDS,
) -> None:
    records, digest, progress = source.records(), xxhash.xxh3_64(), output.progress

    def note(record: Record) -> None:
        digest.update(repr((record.item, source.row(record, record.error))).encode())

    for record in islice(records, progress.records):
        note(record)
    if progress.records and digest.hexdigest() != progress.records_hash:
        raise InputError("The output was begun with another input. Choose another --output.")
    header = "" if progress.size else source.header()
    for block in _blocks(records, block_records):
        items = [record.item for record in block if record.item is not None]
        found = iter(model.search_each(items, scored=False, **options))
        outcomes = [record.error if record.item is None else next(found) for record in block]
        rows = [header]
        for record, outcome in zip(block, outcomes, strict=True):
            note(record)
            rows.append(source.row(record, outcome))
        failures = sum(isinstance(outcome, TercetError) for outcome in outcomes)
        output.append("".join(rows), len(block), failures, digest.hexdigest())
        header = ""
        for record, outcome in zip(block, outcomes, strict=True):
            report(record, outcome)
    if header:
        output.append(header)


def _blocks(records: Iterator[Record], most: int) -> Iterator[list[Record]]:
    block: list[Record] = []
    size = 0
    for record in records:
        block.append(record)
        size += record.size
        if len(block) == most or size >= _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block
