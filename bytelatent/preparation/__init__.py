"""Turns any corpus into shuffled shards: fetches, shuffles, splits and tokenizes."""
