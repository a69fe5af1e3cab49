"""The steps after training: selection, test scoring, the report and distillation."""
