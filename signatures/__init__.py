"""The typed DSPy signatures."""
