"""The pipeline's steps that read or change a request: its head, the leak guard and secrets."""
