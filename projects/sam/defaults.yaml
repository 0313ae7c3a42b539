# SAM's keys. docs/models.md describes them.
MODEL:
  SAM:
    PATCH_SIZE: 16
    FINDER: google/owlvit-base-patch32@cbc355fb364588351c5d51c7f74465e8e7ec6f72
