"""Similar logged steps, for the simulator."""
