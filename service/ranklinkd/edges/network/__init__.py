"""TCP to other nodes: listening ports, dialling, and the links between daemons."""
