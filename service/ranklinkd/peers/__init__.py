"""The link between daemons, as bytes in and bytes out. Nothing here does I/O."""
