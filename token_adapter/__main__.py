"""`python -m token_adapter`, for a checkout that is not installed."""

from token_adapter.cli import main

main()
