"""What the readers share: files, rows, tables, times, splits, drafts of records and finding videos."""
