"""Muon: its transformations, its routes, and the whole optimizer."""
