"""Read from the data sources what a model needs, by `by` group and level, and validate the rows."""
