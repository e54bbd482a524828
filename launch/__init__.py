"""The command line, process launch and the demo."""
