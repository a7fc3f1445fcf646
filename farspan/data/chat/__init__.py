"""Conversations: from a record, through the model's chat template, to token ids and targets."""
