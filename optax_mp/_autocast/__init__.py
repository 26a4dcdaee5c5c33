"""Running the matmuls of a float32 function in 16 or 8 bits.

`transform` is the entry. The function is traced in float32, and `matmul_graph` finds its matmuls.
`origins` and `uses` tell where each one's operands come from and where its result goes, `rules`
chooses its dtypes from that, and `plan` gathers the choices. `interpreter` then runs the program
again, with `matmuls` in place of the originals. To *downcast* a matmul is to run it in 16 bits.
"""
