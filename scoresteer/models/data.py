"""The data module of a config."""

from scoresteer import ranks
from scoresteer.datamodules.array_datamodule import ArrayDataModule
from scoresteer.datamodules.shard_datamodule import ShardDataModule
from scoresteer.errors import UserError
from scoresteer.settings.data import Data
from scoresteer.settings.finetuning import without_images


def open_data(settings: Data, seed: int = 0) -> ArrayDataModule | ShardDataModule:
    """Return the DataModule of these settings. Every rank must call it."""
    if without_images(settings.path):
        raise UserError(
            f"data.path={settings.path} holds no images, and this needs real ones. Give shards: --data for "
            "evaluate, data.path for train."
        )

    def open_here() -> ArrayDataModule | ShardDataModule:
        kind = ArrayDataModule if settings.is_arrays else ShardDataModule
        return kind.from_settings(settings, seed)

    return ranks.leading(open_here)


def open_shards(settings: Data) -> ShardDataModule:
    """Return the DataModule of settings that must name images. Every rank must call it."""
    data = open_data(settings)
    if not isinstance(data, ShardDataModule):
        raise UserError(f"Evaluation scores images, and {settings.path} holds arrays. Give shards of images.")
    return data
