"""The protocol of the link between daemons, as bytes in and bytes out. Nothing here does I/O."""
