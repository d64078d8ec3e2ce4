"""The tuned GPU kernels, each built for one `Variant`."""
