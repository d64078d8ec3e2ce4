"""What all operations share, between a user's call and a back end. The operations are in `ops`.

operation        the description of an operation, from which the rest is derived
dispatch         the choice of route for each call
checks           the checks of single arguments, and of the overlap of `out`
tensors          direct launches on tensors
other_arrays     launches on NumPy, CuPy and other arrays
plan_cache       plans, kept by call class and traced for new sizes
backends         each device's back end, and PyTorch's CPU threads
library          the operators that are registered with PyTorch
autograd         the autograd node
dtensor          DTensor's sharding rules
unfused          the same mathematics in PyTorch operations
torch_internals  every private name of PyTorch that we use
grn              only for stored models, which import it by this name
rescaling        only for stored models, which import it by this name
"""
