"""From a specialised function to a binary, by way of the cache."""
