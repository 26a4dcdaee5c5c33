"""A transformation among others: inside a master wrapper, or in a chain behind a loss scaler."""
