"""From photos and videos to named results."""
