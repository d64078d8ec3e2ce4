"""The family that stores one term for each element, as for x's gradient, in 16-byte packets."""
