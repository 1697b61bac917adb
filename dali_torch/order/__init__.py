"""Which sample comes when, and on which rank. Nothing here reads data."""
