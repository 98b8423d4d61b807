"""Which addresses and rails two ranks use, as pure functions of the roster."""
