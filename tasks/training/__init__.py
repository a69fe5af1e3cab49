"""The training loop and the execution of trials."""
