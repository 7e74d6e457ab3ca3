"""Where runs and evaluations go: other processes, SLURM and AzureML."""
