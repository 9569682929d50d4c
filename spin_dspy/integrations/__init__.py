"""SPIN inside other systems."""
