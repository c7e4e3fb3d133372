"""The flat data that crosses the seams: traces, launch records, templates and plans."""
