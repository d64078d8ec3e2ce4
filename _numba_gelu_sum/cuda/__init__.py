"""The CUDA back end. Importing `plan` needs neither a GPU nor numba-cuda."""
