"""A fictional plant with seeded data and real tools. Everything in it is synthetic."""
