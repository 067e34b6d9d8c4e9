"""Training: speed beside peers, scaling over ranks, the GPU path, and survival of faults."""
