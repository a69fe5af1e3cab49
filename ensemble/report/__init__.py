"""The HTML report, the console summary and the paper tables."""
