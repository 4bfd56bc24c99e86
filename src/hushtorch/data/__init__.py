"""Readers of data sets and of users' own files."""
