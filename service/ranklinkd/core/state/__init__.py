"""The node's tables: generations, leases, endpoint pairs, channel ends and their regions."""
