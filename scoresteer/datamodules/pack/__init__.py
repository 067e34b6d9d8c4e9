"""Writing shards from folders, archives, tables and arrays."""
