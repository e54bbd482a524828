"""`vidlang doctor`: whether an allocation can train, found out in a few minutes whatever hangs or dies."""
