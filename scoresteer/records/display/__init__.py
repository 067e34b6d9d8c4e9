"""Results in words, tables and plots, for the terminal, the report and notebooks."""
