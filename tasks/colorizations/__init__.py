"""Functions from a stack to a backbone's input."""

from tasks.colorizations.builtin import COLORIZATIONS, Colorization

__all__ = ["COLORIZATIONS", "Colorization"]
