"""The `hushtorch` command."""
