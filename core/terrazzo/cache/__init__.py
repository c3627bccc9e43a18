"""The cache's storage, on disk and on a server. Users and plugins know it as `terrazzo.runtime.cache`."""
