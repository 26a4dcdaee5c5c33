"""How masters and moments are stored."""
