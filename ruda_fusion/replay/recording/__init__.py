"""Write down one call of a function as ATen ops on numbered storages."""
