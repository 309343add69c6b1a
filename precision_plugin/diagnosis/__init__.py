"""Finding out what went wrong, by running it again."""
