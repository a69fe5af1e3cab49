"""Reading a whole data set from one file: a zip archive, a .npz file or Parquet."""
