"""The exception for invalid user input."""


class InputError(ValueError):
    """Invalid input. The message gives the problem, its location and the remedy; a command exits 2."""
