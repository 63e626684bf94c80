"""What each request used and cost, and the files and totals that keep it."""
