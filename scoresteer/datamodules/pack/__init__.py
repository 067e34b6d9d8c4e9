"""Writing the samples of a source as WebDataset shards. Start at `packing`."""
