"""The rest of what `bl.` offers: launching runs, and using trained models."""
