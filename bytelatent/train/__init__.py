"""The one loop, its executor and its callbacks."""
