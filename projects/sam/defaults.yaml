# SAM's keys. docs/models.md describes them.
MODEL:
  SAM:
    PATCH_SIZE: 16
    FINDER: google/owlvit-base-patch32
