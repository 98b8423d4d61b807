"""The immutable data that goes into the core, comes out of it and crosses between daemons."""
