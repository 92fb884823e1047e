"""The short script, for an eager failure of one call: inputs, the library's calls, a reference."""
