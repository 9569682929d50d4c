"""The linear gate and the stop rule of version 1 programs."""
