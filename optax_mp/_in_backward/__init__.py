"""`step_in_backward`: using each gradient where the backward pass makes it."""
