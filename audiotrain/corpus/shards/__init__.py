"""Corpora whose audio lies inside tar or Parquet files."""
