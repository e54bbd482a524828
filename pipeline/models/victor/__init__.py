"""VICTOR: one joint encoder, its momentum copy, three queues and a decoder."""
