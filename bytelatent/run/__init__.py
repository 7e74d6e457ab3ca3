"""From a config to a running job: resolve, check, build, and the life of the process."""
