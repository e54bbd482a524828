"""The strategies of `vidlang train`."""
