import io
import tarfile
from itertools import islice
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from scoresteer.datamodules.pack.packing import pack
from scoresteer.datamodules.shard_datamodule import ShardDataModule


def picture(seed=0, height=24, width=32):
    """Smooth, coloured and asymmetric, so that JPEG keeps it and any turn or swap of channels shows."""
    corners = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def write_tar(path, files, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, data in files.items():
            data = data.encode() if isinstance(data, str) else data
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def numbered(folder, count, side=4, **settings):
    """Shards whose images hold their own number in the first two pixels, and whose labels are it mod 7."""
    images = np.random.default_rng(0).integers(256, size=(count, side, side), dtype=np.uint8)
    images[:, 0, 0], images[:, 0, 1] = np.divmod(np.arange(count), 256)
    np.savez(folder / "source.npz", images=images, labels=np.arange(count) % 7)
    pack(folder / "source.npz", folder / "shards", **settings)
    return folder / "shards"


def numbers(x):
    pixels = ((x[:, 0, 0, :2] + 1) * 127.5).round().long()
    return (pixels[:, 0] * 256 + pixels[:, 1]).tolist()


def placed(data, rank=0, ranks=1, step=0, accumulation=1):
    """The DataModule as one rank of a trainer sees it. test_training.py uses real ones."""
    data.trainer = SimpleNamespace(
        global_rank=rank,
        world_size=ranks,
        global_step=step,
        accumulate_grad_batches=accumulation,
        strategy=SimpleNamespace(root_device=torch.device("cpu")),
    )
    return data


def batches(data, count):
    return [data.on_after_batch_transfer(batch) for batch in islice(data.train_dataloader(), count)]


def contents(path, **settings):
    """Every training sample as (class name, pixels), in an order that ignores the shuffle."""
    data = ShardDataModule(path, **settings)
    images, labels = data.images(torch.arange(data.info.count))
    names = [*data.info.classes, ""]
    return sorted(
        (names[label], image.numpy().tobytes()) for label, image in zip(labels, images, strict=True)
    )


def planar(image):
    return np.atleast_3d(image).transpose(2, 0, 1).tobytes()
