prompt: "Review: {{ text }} Mood:"
labels: {good: [" good", " fine"], bad: " bad"}
answer: truth
