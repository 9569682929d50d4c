"""The plan type, its text forms, validation and mending. No model and no I/O."""
