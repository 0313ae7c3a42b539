"""The operations that take the time. `backend` picks the implementation of each."""
