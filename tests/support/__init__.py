"""Model builders and other shared test code."""
