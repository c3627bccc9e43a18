"""Accesses that a copy engine makes: it moves a *box* of a tensor that a *map* describes. See `engines`."""
