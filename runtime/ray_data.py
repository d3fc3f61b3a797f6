"""Running a bundle over a Ray Data dataset. Ray does all the scheduling."""

import os
from typing import Any

from runtime.core.errors import InputError
from runtime.jobs.formats.records import is_blank, result_columns, results_of
from runtime.jobs.run import BLOCK_RECORDS
from runtime.loading import load


def generate_dataset(
    dataset: Any,
    bundle: str | os.PathLike[str],
    *,
    field: str = "text",
    output_field: str = "output",
    workers: int = 1,
    threads: int = 1,
    use_gpu: bool = False,
    **options: Any,
) -> Any:
    """`dataset` with the columns that `tercet generate` adds to a file. A bad row fails alone.

    `bundle` must be at the same path on every node. Each of `workers` loads it once.
    """
    from ray.data import ActorPoolStrategy

    device = "cuda" if use_gpu else "cpu"
    return dataset.map_batches(
        _Worker,
        fn_constructor_args=(
            os.path.abspath(bundle),
            device,
            threads,
            field,
            output_field,
            options,
        ),
        batch_size=BLOCK_RECORDS,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(size=workers),
        num_cpus=threads,
        num_gpus=int(use_gpu),
    )


class _Worker:
    def __init__(
        self,
        bundle: str,
        device: str,
        threads: int,
        field: str,
        output_field: str,
        options: dict[str, Any],
    ) -> None:
        self._model = load(bundle, device, threads)
        self._field = field
        self._columns = result_columns(output_field)
        self._options = options

    def __call__(self, table: Any) -> Any:
        import pyarrow

        if self._field not in table.column_names or set(self._columns) & set(table.column_names):
            raise InputError(
                f"The dataset needs a column {self._field!r} and none named {self._columns[0]!r}; "
                f"it has {table.column_names}. Pass field or output_field."
            )
        items = [None if is_blank(item) else item for item in table[self._field].to_pylist()]
        given = [item for item in items if item is not None]
        found = iter(self._model.search_each(given, scored=False, **self._options))
        rows = [results_of(None if item is None else next(found)) for item in items]
        text = pyarrow.string()
        if self._model.processor.options(self._options).num_return_sequences > 1:
            text = pyarrow.list_(text)
        kinds = (text, text, pyarrow.bool_(), pyarrow.string(), pyarrow.int64())
        for index, (name, kind) in enumerate(zip(self._columns, kinds, strict=True)):
            table = table.append_column(name, pyarrow.array([row[index] for row in rows], kind))
        return table
