"""The file format of saved graphs, and the checks that loading makes."""
