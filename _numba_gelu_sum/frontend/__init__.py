"""All that knows PyTorch, NumPy or CuPy: checks, the choice of route, operators and autograd."""
