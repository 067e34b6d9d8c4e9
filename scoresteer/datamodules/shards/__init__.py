"""Reading WebDataset shards: ours and other people's, local and remote."""
