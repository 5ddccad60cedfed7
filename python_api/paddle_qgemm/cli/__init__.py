"""The `paddle-qgemm` command: one module a subcommand. Only those that need Paddle import it."""
