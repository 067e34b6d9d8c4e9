"""Results as tables, plots and report.html."""
