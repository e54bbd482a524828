"""Lightning callbacks, each with one job. Any of them works alone in any Trainer."""
