"""How a stack of layers is run: plainly, as a CUDA graph, or split over a team of ranks."""
