"""Jobs beside the current process, through submitit."""
