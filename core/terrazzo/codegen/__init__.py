"""Libraries that back ends build on."""
