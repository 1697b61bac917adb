"""From encoded pictures and a user's transform to a column of pixels."""
