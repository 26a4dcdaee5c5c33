"""`train_step`: the usual step, compiled with the fastest strategy that fits a budget.

`loops` and `nnx_loop` take a call's arguments apart, and `arguments` makes a key of their types.
For a new key, `budgets` finds how much memory there is, and `search` compiles the candidates of
`strategies` until one fits. Before each call, `memory` checks that it still does.
"""
