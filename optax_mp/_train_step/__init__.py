"""`train_step`: the usual step, in the fastest form that fits a budget."""
