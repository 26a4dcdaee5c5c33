"""The public functions that read or write a whole optimizer state, such as `stats`, `master_params`
and `carry_over`.
"""
