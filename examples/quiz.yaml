prompt: |-
  Question: {{ question }}
  Answer:
options_from: choices
separator: " "
answer_index: answer
