"""Turns a fixture into one script that needs only torch and the library under test."""
