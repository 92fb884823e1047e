"""From a failure to a finding: known defects, confirmation, shrinking, duplicates and replay."""
