"""Networks, their input transforms and their checkpoints."""
