"""The functions behind `ss.train`, `evaluate`, `score`, `export` and the commands."""
