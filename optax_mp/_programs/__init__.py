"""JAX programs: tracing them, reading them as one graph, and running them again with changes.

Every rewrite starts here. `tracing` turns a user's function into a jaxpr, and `graph` turns that
into `Value`s and `Node`s inside a `Call`. A rewrite replaces some nodes by `Task`s, and `running`
traces the result. Only `jaxprs` knows how JAX lays out its own objects.
"""
