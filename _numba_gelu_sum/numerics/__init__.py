"""The formulas and their coefficients, once for both devices."""
