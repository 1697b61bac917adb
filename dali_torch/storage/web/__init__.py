"""Web servers, and the clouds whose files have links: Google Cloud Storage, Azure and the Hugging Face hub."""
