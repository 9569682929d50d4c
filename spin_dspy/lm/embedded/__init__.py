"""The small model that runs in process, and the rules that make up for its size."""
