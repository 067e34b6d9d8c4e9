"""The endless, resumable stream of batches that the DataModules share."""
