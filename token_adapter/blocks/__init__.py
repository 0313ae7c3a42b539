"""Our one block per layout, and the way of a span's tokens through such blocks."""
