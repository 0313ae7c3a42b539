# OWL-ViT's keys. docs/models.md describes them.
MODEL:
  OWL:
    PROMPT: a photo of a {}
    PATCH_SIZE: 32
