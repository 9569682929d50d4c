"""Running a plan: Python agents, MCP servers and the journal."""
