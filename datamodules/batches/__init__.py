"""Records to clips and batches."""
