"""Which point to measure next: Auto (Bayesian optimisation), its open-loop form, and Brute."""
