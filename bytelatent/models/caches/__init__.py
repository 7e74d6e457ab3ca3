"""What a model remembers of earlier tokens while it generates."""
