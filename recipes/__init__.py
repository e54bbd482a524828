"""The shipped recipes, as package data: `<model>/<size>.yaml`."""
