"""From text files to packed rows of tokens."""
