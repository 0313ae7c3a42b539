"""The Detectron2 side of a study: settings as configs, and datasets as labels."""
