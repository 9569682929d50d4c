"""The queries and plans from which rebuild_data.py makes the synthetic sample."""
