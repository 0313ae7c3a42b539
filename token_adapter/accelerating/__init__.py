"""`accelerate`: one number in, and the gentlest setting that reaches it on this machine."""
