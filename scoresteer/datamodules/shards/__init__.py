"""Reading WebDataset shards by offset: ours and other people's, local and remote.

`indexing.open_dataset` gives a `Catalog` of any shards, and a `Reader` decodes batches from it.
"""
