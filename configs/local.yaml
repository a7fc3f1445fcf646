# Baseline: every layer sees 512 tokens. Cost per token and cache are constant, and nothing far away can be retrieved.
base: small
model: {pattern: L}
