"""The way from a call on segments to its kernels. Each file has a namesake for dense sums."""
