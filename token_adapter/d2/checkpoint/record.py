from token_adapter.d2.modeling.record import config_record  # noqa: F401  TEMPORARY
