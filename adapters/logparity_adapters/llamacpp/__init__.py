"""llama.cpp. Its native route takes and gives ids, but lists nothing for a token that ends inside a character."""
