"""An example of a package that extends graphlab through entry points."""
