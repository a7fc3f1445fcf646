# Baseline: every layer sees the whole document. `local` and `hybrid` differ from it only in the pattern.
base: small
model: {pattern: F}
