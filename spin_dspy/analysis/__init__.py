"""Tables and figures from saved logs."""
