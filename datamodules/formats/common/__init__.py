"""What the readers share: files, tables, times, captions, splits and finding videos."""
