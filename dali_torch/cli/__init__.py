"""The `dali-torch` command."""
