"""Finding related samples in data that declares no groups."""
