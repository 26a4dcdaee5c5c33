"""`blockwise`: computing large intermediate results one block of rows at a time.

Take `loss = logsumexp(x @ head) - (x @ head)[labels]`. The matmul's result is *large*, and so is
what follows from it elementwise. Those values are a *region*, and the two nodes that make them
small again are its *outputs* (`regions`). Each output could run on blocks of tokens or on blocks of
the vocabulary (`options`). `choosing` takes the cheaper, and puts both outputs into one loop.
`planning` does so for a whole program, and `running` emits the loops.
"""
