"""Makes a failing scenario small, and finds out which of its features the failure needs."""
