"""Lightning callbacks, each with one job. Any of them works alone, in any Trainer that fits a recipe's module."""
