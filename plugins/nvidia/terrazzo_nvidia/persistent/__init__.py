"""The schedule `persistent`: in a loop over tiles, one tile's stores run under the next tile's loads."""
