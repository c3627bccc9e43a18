"""What the alias changes in PyTorch. `site/_terrazzo_watch.py` says when each part is applied."""
