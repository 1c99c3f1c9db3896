"""Graph rewriting for any dialect: the driver, edits, history, provenance and verification."""
