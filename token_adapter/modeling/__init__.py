"""What every Detectron2 model here builds on. The projects import this, and `d2` imports them."""
