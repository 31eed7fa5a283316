"""What ships with the package: trained weights, their model cards, and the catalogue of models and configs."""
