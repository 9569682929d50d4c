"""Stand-ins and builders that several test files share."""
