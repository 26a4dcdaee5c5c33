"""The optimizers: Adam, Lion and Muon, an average of the weights, and compression for any other
optimizer's state.
"""
