"""Models from anywhere: our checkpoints, Hugging Face's and Lingua's."""
