"""Opening and saving runs, exports and bases, and the tasks that build their models."""
