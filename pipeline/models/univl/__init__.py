"""UniVL: two encoders, a cross encoder and a decoder."""
