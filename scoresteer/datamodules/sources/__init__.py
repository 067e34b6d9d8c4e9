"""Listing the samples of a folder, archive, table, array or set of shards. Start at `opening`."""
