"""Drawing predictions and tokens."""
