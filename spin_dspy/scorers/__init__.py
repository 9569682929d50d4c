"""What judges a plan: the gates, the critics, and the two together."""
