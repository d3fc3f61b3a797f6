"""Taking records through a model a block at a time."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import xxhash

from runtime.core.errors import InputError, TercetError
from runtime.jobs.formats.records import Format, Outcome, Record
from runtime.jobs.output import Output
from runtime.model import Model

BLOCK_RECORDS = 512  # enough to sort into full batches; a kill loses little more than one block
_BLOCK_CHARACTERS = 1 << 18

Report = Callable[[Record, Outcome], None]


class Block(NamedTuple):
    records: list[Record]
    report: Report


def run_job(
    model: Model,
    source: Format,
    output: Output,
    options: Mapping[str, Any],
    begin_report: Callable[[], Report],
    block_records: int = BLOCK_RECORDS,
    reads_ahead: bool = True,
) -> None:
    """`begin_report` is called as each block has been read.

    Reading ahead keeps the batch full, but would hold outputs back while a pipe is silent.
    """
    records, digest, progress = source.records(), xxhash.xxh3_64(), output.progress

    def note(record: Record) -> None:
        digest.update(repr((record.item, source.row(record, record.error))).encode())

    for record in islice(records, progress.records):
        note(record)
    if progress.records and digest.hexdigest() != progress.records_hash:
        raise InputError("The output was begun with another input. Choose another --output.")
    header = "" if progress.size else source.header()
    blocks = (Block(block, begin_report()) for block in _blocks(records, block_records))
    for (block, report), outcomes in _outcomes(model, blocks, options, reads_ahead):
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


def _outcomes(
    model: Model, blocks: Iterator[Block], options: Mapping[str, Any], reads_ahead: bool
) -> Iterator[tuple[Block, list[Outcome]]]:
    read: deque[Block] = deque()
    failures: list[Exception] = []

    def inputs() -> Iterator[list[Any]]:
        try:
            for block in blocks:
                read.append(block)
                yield [record.item for record in block.records if record.item is not None]
        except Exception as error:  # the blocks before it must still be written
            failures.append(error)

    results = (model.search_each(items, scored=False, **options) for items in inputs())
    if reads_ahead:
        results = model.search_blocks(inputs(), scored=False, **options)
    with closing(results):
        for found in map(iter, results):
            block = read.popleft()
            yield (
                block,
                [record.error if record.item is None else next(found) for record in block.records],
            )
    if failures:
        raise failures[0]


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
