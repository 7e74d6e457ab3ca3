"""The files that people have, as records and as texts."""
