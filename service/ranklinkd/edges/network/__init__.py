"""TCP between nodes: listening, dialling, and carrying the links between daemons."""
