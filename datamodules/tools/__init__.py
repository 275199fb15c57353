"""What `t2i check` and `t2i preview` do with a dataset."""
