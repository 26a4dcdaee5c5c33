"""Masters, loss scales, the overflow check, accumulation, and the wrapper that joins them."""
