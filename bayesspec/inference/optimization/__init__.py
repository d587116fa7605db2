"""Mode search, and numerical tests for an improper posterior."""
