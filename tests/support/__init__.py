"""What the tests share: small models, naive loops and a fake clock."""
