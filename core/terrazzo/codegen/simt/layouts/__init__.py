"""Where a tile's elements are, as linear maps over GF(2), and which layouts suit which ops."""
