"""Tracing a function on what users pass, NNX objects too."""
