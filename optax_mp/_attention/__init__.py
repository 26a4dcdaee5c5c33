"""Recognizing an attention and its mask by what they compute, for `blockwise` and `autocast`.

An attention is a matmul of queries and keys, some elementwise operations on those scores, a
softmax, and a matmul with the values. `recognition` finds that pattern in a program's graph, and
`layouts` and `frames` work out which axes are the batch, the heads, the queries and the keys.
`diagonals` and `masks` prove which part of the mask is causal or a window, and `terms` states the
rest as a scale, biases and masks. Nothing here changes a program: `_fusion` does that.
"""
