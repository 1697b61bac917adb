"""What a batch is made of: columns, features, and work that is still to be done on them."""
