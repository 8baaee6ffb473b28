"""Scenarios: every module here is imported, and its @scenario functions are found."""
