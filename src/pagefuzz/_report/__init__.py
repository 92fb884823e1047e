"""Findings and coverage, for people: plain text, and one HTML page."""
