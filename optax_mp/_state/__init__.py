"""Readers and writers of a whole optimizer state."""
