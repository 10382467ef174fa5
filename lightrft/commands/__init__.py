"""One file for each command. It builds the parts, and then calls them."""
