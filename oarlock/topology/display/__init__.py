"""A topology as a table or a picture."""
