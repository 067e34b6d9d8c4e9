"""Opening shards once for a whole job, whose ranks share the indexing."""

import logging
import math
from pathlib import Path

from scoresteer import cache, ranks
from scoresteer.callbacks.preemption import vote
from scoresteer.datamodules.shards.catalog import Catalog
from scoresteer.datamodules.shards.indexing import ForeignShards, find_dataset, open_dataset, scans_of
from scoresteer.datamodules.shards.manifest import Shard, index_name
from scoresteer.datamodules.shards.scanning import is_scanned
from scoresteer.datamodules.stream.progress import progress
from scoresteer.evaluation.progress import exclusive
from scoresteer.host import own_cores, ranks_on_node
from scoresteer.settings.data import Fields

log = logging.getLogger(__name__)


def open_together(path: str, fields: Fields, cache_gb: float) -> Catalog:
    """Return what `open_dataset` does. Every rank must call it.

    Rank 0 alone lists and checks the shards. If they need an index, all ranks read them. A stop signal ends
    that with `Stopped`, and the next job reads only the shards that are left.
    """
    found = ranks.first(lambda: find_dataset(path, fields))
    catalog = found if isinstance(found, Catalog) else _index(found, cache_gb)
    if _index_states(catalog) == ranks.first(lambda: _index_states(catalog)):
        return catalog
    return open_dataset(path, fields, cache_gb)  # This node has its own copy of the data, or its own cache.


def _index_states(catalog: Catalog) -> list[object]:
    paths = [catalog.folder / index_name(split) for split in catalog.manifest.splits]
    return [cache.file_state(path) for path in paths if path.exists()]


def _index(dataset: ForeignShards, cache_gb: float) -> Catalog:
    with exclusive(Path(f"{dataset.folder}.scan.lock"), vote):  # The jobs of a sweep start together.
        shards = ranks.first(lambda: _unscanned(dataset))
        if shards:
            log.info("Indexing %d shards of %s; this happens once.", len(shards), dataset.location)
        scans = scans_of(dataset, shards[ranks.rank() :: ranks.count()], own_cores(ranks_on_node()))

        def scan_next() -> None:
            next(scans, None)  # It is now in the cache, where rank 0 will find it.

        with progress("Reading shards", len(shards)) as advance:
            for _ in range(math.ceil(len(shards) / ranks.count())):
                ranks.collect(scan_next)
                advance(ranks.count())
                vote()
    return ranks.first(lambda: dataset.index(cache_gb))


def _unscanned(dataset: ForeignShards) -> list[Shard]:
    shards = [shard for listed in dataset.splits.values() for shard in listed]
    return [shard for shard in shards if not is_scanned(shard, dataset.fields)]
