"""How masters and moments are stored.

A *format* knows how to encode and decode one leaf: `masters` has those of the master weights, and
`moment_format`, `int8` and `factored` those of the moments. A *store* keeps a whole tree's moments
in some format, and steps them by an optimizer's rule: `adam_store` for two moments, and
`momentum_store` for one. `layout` says which small leaves share one flat array.
"""
