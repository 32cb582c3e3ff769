"""A large corpus as arrays on disk, so that a start neither reads its tables again nor holds its clips in memory."""
