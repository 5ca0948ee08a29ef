"""The content rule of `api:`, which keeps a model provider from carrying a cell's data to other hosts."""
