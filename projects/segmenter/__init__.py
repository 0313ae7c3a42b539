"""Segmenter, with the official parameter names. Only `meta_arch` needs Detectron2."""
