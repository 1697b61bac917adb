"""What release 0.1.0 gave: its orders, its saved states and how they resumed. Later versions must give the same."""
