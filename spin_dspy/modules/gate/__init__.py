"""A small learned scorer of plan prefixes."""
