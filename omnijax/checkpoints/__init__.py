"""Published checkpoints: finding their files, checking them, and reading their tensors into modules."""
