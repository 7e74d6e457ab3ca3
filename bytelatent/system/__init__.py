"""What any program needs of its machine: files, signals, locks, the hub and the terminal."""
