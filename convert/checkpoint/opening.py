"""From what the user names to a checkpoint: a whole model, an adapter, or a folder with both."""

from convert.checkpoint.config import ADAPTER_CONFIG_FILE, CONFIG_FILE
from convert.checkpoint.hub import MODEL_FILES, Location
from convert.checkpoint.source import Checkpoint
from convert.checkpoint.tensors import has_weights
from convert.errors import CheckpointError
from convert.settings import Settings
from runtime.core.errors import OptionError, TercetError


def open_checkpoint(source: str, settings: Settings = Settings()) -> Checkpoint:  # noqa: B008
    if settings.base is not None and settings.merged:
        raise OptionError("--base applies an adapter, and --merged leaves it out. Give only one.")
    location = Location.find(source, settings.revision, settings.subfolder)
    if (location.folder / ADAPTER_CONFIG_FILE).is_file() and not settings.merged:
        checkpoint = _with_adapter(location, settings.base)
    elif settings.base is not None:
        raise OptionError(f"--base is for an adapter, and {source} has no adapter_config.json.")
    else:
        checkpoint = Checkpoint(location)
    if settings.tokenizer is not None:
        checkpoint.named_tokenizer = Location.find(settings.tokenizer)
        if not checkpoint.named_tokenizer.fetch_tokenizer():
            raise CheckpointError(f"--tokenizer names {settings.tokenizer}, which has none.")
    return checkpoint


def _is_source(base: Location, adapter: Location) -> bool:
    return base.root.samefile(adapter.root) and (adapter.folder / CONFIG_FILE).is_file()


def _has_whole_model(location: Location) -> bool:
    if not (location.folder / CONFIG_FILE).is_file():
        return False
    location.fetch(MODEL_FILES)
    return has_weights(location.folder)


def _with_adapter(location: Location, base: str | None) -> Checkpoint:
    from convert.checkpoint.adapters import AdaptedCheckpoint  # peft is slow to import

    if base is not None:
        found = Location.find(base)
        # --base has no subfolder of its own, so naming the source means the adapter's.
        return AdaptedCheckpoint(location, location if _is_source(found, location) else found)
    if not _has_whole_model(location):
        return AdaptedCheckpoint(location)
    whole, both = Checkpoint(location), f"{location.name} holds a whole model and an adapter"
    cure = (
        "Pass --merged if its weights include the adapter, or --base with the model to apply the "
        "adapter to, which may be this one."
    )
    try:
        adapted = AdaptedCheckpoint(location, location)
        is_merged = adapted.is_merged_already()
    except TercetError as error:
        raise type(error)(f"{both}. {error} {cure}") from None
    if is_merged is None:
        raise CheckpointError(f"{both}, and it is unclear whether they are merged. {cure}")
    if is_merged:
        whole.notes.append(
            "The folder's weights include the adapter beside them, so it was not applied again. "
            "--base would apply it."
        )
        return whole
    adapted.notes.append(
        "The folder's weights lack the adapter beside them, so it was merged into them. "
        "--merged would leave it out."
    )
    return adapted
