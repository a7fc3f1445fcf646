"""Hugging Face folders, in and out. `families` says how each transformers class differs from Llama."""
