"""Evaluation: FID and the grid beside torchmetrics, the search, memory and class shares."""
