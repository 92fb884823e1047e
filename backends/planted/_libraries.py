"""Wrong glue round real kernels."""
