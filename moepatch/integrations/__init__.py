"""One folder for each trainer that needs code of its own."""
