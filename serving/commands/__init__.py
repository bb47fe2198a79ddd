"""One module a command. None imports jax until it runs, so that `--help` is quick."""
