"""The hook for verl: `hook` turns moepatch on in a worker, and the rest are its patches of verl."""
