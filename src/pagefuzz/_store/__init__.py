"""What users keep: fixtures, the ledger and their settings."""
