"""What clients do: several train at once, each on its own row of stacked weights."""
