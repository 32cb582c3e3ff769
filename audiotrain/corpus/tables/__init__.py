"""Tables as people save them, read into rows of named fields: delimited text, JSON Lines and Parquet."""
