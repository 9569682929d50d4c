"""The DSPy modules, and the learned gate that stands in front of the critic."""
