"""Samples per second beside the usual webdataset pipeline, on the same shards and cores.

Both sides decode, resize if need be, flip, and give normalised float32 batches with labels.
"""

import argparse
import io
import os
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np
import webdataset as wds
from matplotlib.cbook import get_sample_data
from PIL import Image
from torchvision import transforms

import scoresteer as ss
from scoresteer.datamodules.sources.opening import open_source

BATCH = 64


def photographs(count, width, height):
    """Yield JPEGs of random parts of a real photograph, which matplotlib ships."""
    photo = Image.open(get_sample_data("grace_hopper.jpg"))
    random = np.random.default_rng(0)
    for _ in range(count):
        left = int(random.integers(12))
        top = int(random.integers(225))
        file = io.BytesIO()
        photo.crop((left, top, left + 500, top + 375)).resize((width, height)).save(file, "JPEG", quality=90)
        yield file.getvalue()


def write_shards(folder, jpegs, count):
    folder.mkdir()
    with wds.ShardWriter(f"{folder}/%03d.tar", maxcount=count // 4, verbose=0, encoder=True) as writer:
        for number in range(count):
            writer.write({"__key__": f"{number:06d}", "jpg": jpegs[number % len(jpegs)], "cls": number % 10})
    return folder


def theirs(folder, resize, workers):
    steps = [transforms.Resize(resize), transforms.CenterCrop(resize)] if resize else []
    steps += [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    samples = wds.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=4).repeat().shuffle(1000)
    samples = samples.decode("pil").to_tuple("jpg", "cls").map_tuple(transforms.Compose(steps), None)
    return iter(wds.WebLoader(samples.batched(BATCH), batch_size=None, num_workers=workers))


def ours(folder, resize, workers):
    data = ss.ShardDataModule(folder, batch_size=BATCH, size=resize, flip=True, workers=workers)
    return map(data.on_after_batch_transfer, data.train_dataloader())


def rate(batches, seconds):
    """Return the samples per second. The first batches, which fill the buffers, are not timed."""
    for _ in islice(batches, 6):
        pass
    start = time.perf_counter()
    count = 0
    while time.perf_counter() < start + seconds:
        count += len(next(batches)[0])
    return count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", help="a folder or archive of 32-pixel JPEGs to use, such as CIFAR-10")
    parser.add_argument("--seconds", type=float, default=4, help="for each measurement")
    options = parser.parse_args()
    if options.tiny:
        tiny = [item.image.read() for item in open_source(options.tiny).items]
    else:
        tiny = list(photographs(200, 32, 32))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SCORESTEER_CACHE"] = scratch
        photos = list(photographs(100, 500, 375))
        cases = {
            "32x32 JPEG": (write_shards(Path(scratch, "tiny"), tiny, 10000), None),
            "500x375 JPEG to 256": (write_shards(Path(scratch, "photos"), photos, 2000), 256),
        }
        print("| shards | workers | webdataset | scoresteer | ratio |\n|---|---|---|---|---|")
        for name, (folder, resize) in cases.items():
            for workers in (0, 2):
                usual, new = (rate(side(folder, resize, workers), options.seconds) for side in (theirs, ours))
                print(f"| {name} | {workers} | {usual:,.0f} | {new:,.0f} | {new / usual:.1f} |", flush=True)


if __name__ == "__main__":
    main()
