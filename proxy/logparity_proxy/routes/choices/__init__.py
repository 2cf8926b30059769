"""Scores a set of options after one prompt (S1 to S5, S7, S8).

An option's first characters may merge with the prompt's last ones into a token. So `healing` tokenizes the prompt with
each option, and splits the results into a shared context and a branch for each. `scoring` has the model score every
branch, and turns the sums into probabilities. `terminators` counts the other spellings of what follows an option, and
`literal` keeps a row's text from being read as control tokens. `thinking` has the model reason first, and `after_ids`
splits options after what it has sampled. `asking` puts these together, for this route and for decisions.
"""
