"""Scores a set of options after one prompt (S1 to S5).

An option's first characters may merge with the prompt's last ones into a token. So `healing` tokenizes the prompt with
each option, and splits the results into a shared context and a branch for each. `scoring` has the model score every
branch, and turns the sums into probabilities.
"""
