"""The memory that a compiled program needs."""

import jax


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
