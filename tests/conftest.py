import os
import tempfile

import pytest

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # test workers and ranks share the cores
_cache = tempfile.TemporaryDirectory(prefix="scoresteer-cache-")
os.environ["SCORESTEER_CACHE"] = _cache.name
os.environ["WANDB_CACHE_DIR"] = os.environ["WANDB_DATA_DIR"] = _cache.name


@pytest.fixture
def mixture():
    """Builds three unequal, correlated components in two dimensions, under a given schedule."""
    import scoresteer as ss

    weights, means = [0.5, 0.3, 0.2], [[-2.0, 0.0], [1.5, 1.5], [1.0, -2.0]]
    covariances = [[[0.2, 0.1], [0.1, 0.3]], [[0.15, -0.05], [-0.05, 0.1]], [[0.25, 0.0], [0.0, 0.1]]]
    return lambda *schedule: ss.GaussianMixture(weights, means, covariances, *schedule)
