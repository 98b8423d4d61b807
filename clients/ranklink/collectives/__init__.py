"""Plans collectives. Everything here is a pure function of a call and of where the ranks are."""
