"""What a reply must be: types, vocabulary, parsing and rendering. No I/O."""
