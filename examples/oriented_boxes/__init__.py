"""A point-set head that learns oriented boxes."""
