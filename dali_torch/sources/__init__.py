"""Readers: each turns sample ids into columns, with the pictures still encoded."""
