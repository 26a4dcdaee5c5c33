"""Recognizing an attention and its mask by what they compute, for `blockwise` and `autocast`."""
