"""The model that Auto fits to its measurements: a formula of serving, and a Gaussian process for the rest."""
