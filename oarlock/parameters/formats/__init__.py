"""Other systems' weight files, one module a format. `choice` picks among them."""
