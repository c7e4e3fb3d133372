"""Pictures of a document: repeats are folded, and what is left is drawn a section at a time."""
