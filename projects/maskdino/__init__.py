"""MaskDINO, with the official names. Only `meta_arch` and `from_config` need Detectron2."""
