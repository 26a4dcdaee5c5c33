"""JAX programs: tracing them, one graph of them, their costs, and rebuilding their calls."""
