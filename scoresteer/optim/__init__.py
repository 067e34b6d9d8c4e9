"""The optimiser, EMA, learning-rate schedule and sharding, and the guards around a step."""
