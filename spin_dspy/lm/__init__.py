"""Choosing a language model, and the embedded one."""
