"""Finding samples and their labels, without decoding pixels."""
