"""From a user's files to audited clips, by `load.load_corpus`. Nothing here imports torch or writes to a corpus."""
