"""Features, metrics, the guidance grid and its report."""
