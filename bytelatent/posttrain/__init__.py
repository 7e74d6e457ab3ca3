"""What post-training adds around the loop: references, rollouts, rewards and their validation."""
