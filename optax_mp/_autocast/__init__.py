"""Running the matmuls of a float32 function in 16 or 8 bits."""
