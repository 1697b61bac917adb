"""The dataset classes that users build."""
