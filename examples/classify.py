"""Labels reviews, and sets those aside that the model is not sure of. Usage: python examples/classify.py URL"""

import sys

import logparity

client = logparity.Client(sys.argv[1])
labels = {"positive": [" good", " great"], "negative": [" bad", " terrible"]}
prompt = "Review: I loved it.\nMood: good\nReview: It was awful.\nMood: bad\nReview: {text}\nMood:"
rows = client.label("examples/reviews.csv", prompt, labels, answer="mood")
for row in rows:
    chance = row["probabilities"][row["choice"]]
    print(f"{row['choice'] if chance > 0.65 else 'unsure':9}{chance:4.0%}  {row['row']['text']}")
print(rows)
