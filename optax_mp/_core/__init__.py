"""Trees by path, checks, searching a state, sharding, tables and every platform switch."""
