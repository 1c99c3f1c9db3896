"""The built-in formats. Each package lists what it provides in its `EXTENSIONS`."""
