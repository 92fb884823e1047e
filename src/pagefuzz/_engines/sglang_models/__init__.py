"""SGLang takes outside models as a package, and imports each of its modules."""
