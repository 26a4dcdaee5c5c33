"""Muon: its links, its routes, and the whole optimizer."""
