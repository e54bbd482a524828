"""Starting ranks, and finding this process's place among those that others started."""
