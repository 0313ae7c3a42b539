from token_adapter.d2.data.classes import match_classes  # noqa: F401  TEMPORARY
