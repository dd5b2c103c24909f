"""Message passing on states: one exact sweep, or the iterations of the state form."""
