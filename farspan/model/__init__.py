"""The decoder, its cache, and its way in from Hugging Face."""
