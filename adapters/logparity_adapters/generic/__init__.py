"""Any other server with OpenAI's routes. Nothing is assumed: each reply is checked against its own text."""
