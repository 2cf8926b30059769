"""Labels reviews, and sets those aside that the model is not sure of. Usage: python examples/classify.py URL"""

import sys

import logparity

client = logparity.Client(sys.argv[1])
labels = {"positive": [" good", " great"], "negative": [" bad", " terrible"]}
rows = client.label("examples/reviews.csv", "Review: {text}\nIn a word, the restaurant is", labels, answer="mood")
for row in rows:
    chance = row["probabilities"][row["choice"]]
    print(f"{row['choice'] if chance > 0.7 else 'unsure':9}{chance:4.0%}  {row['row']['text']}")
print(rows)
