"""The builtins of `tl`, by topic. A topic's class holds its rules, which are methods of `Semantic`."""
