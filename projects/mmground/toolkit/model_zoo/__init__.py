"""Model folders: finding, validating, loading and writing them."""
