"""What the commands other than apps.train do."""
