"""A bundle's decoder embeddings, which its sessions share and ensembles compare tokens by."""

import numpy as np

from runtime.bundle.folder import Bundle
from runtime.core.arrays import Array
from runtime.core.errors import BundleError, OptionError, brief


def read_embeddings(bundle: Bundle) -> Array:
    table, size = bundle.manifest.embeddings, bundle.manifest.network.vocab_size
    if table is None:
        raise OptionError(
            f"deepen needs each member's embeddings, and {bundle.folder} does not say where its "
            "are, since Tercet has no description of it. Use method='union'."
        )
    path = bundle.file(table.file)
    try:
        if bundle.manifest.format == "torchscript":
            from runtime.backends.standard.torchscript import read_buffer

            return read_buffer(path, table.name)
        values = np.fromfile(path, table.dtype, size * table.width, offset=table.offset)
        return values.reshape(size, table.width)
    except (OSError, ValueError, AttributeError) as error:
        raise BundleError(f"Cannot read the embeddings in {path}: {brief(error)}") from error
