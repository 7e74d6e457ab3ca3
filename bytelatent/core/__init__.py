"""What every layer shares: the batch, masks, protocols, seeds, errors and the run folder."""
