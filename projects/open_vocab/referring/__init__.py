"""`resc-open`: one box for a referring expression, or none."""
