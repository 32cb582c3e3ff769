"""Files to clips: layouts, the audit and splits. Nothing here needs torch, or writes to a corpus."""
