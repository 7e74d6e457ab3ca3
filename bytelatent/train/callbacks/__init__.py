"""What happens around each step."""
