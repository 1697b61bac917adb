"""Parquet, through pyarrow. Importing any module here needs the extra `parquet`."""
