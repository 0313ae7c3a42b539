"""Files: safe writing, resuming, digests, photos, videos and pictures."""
