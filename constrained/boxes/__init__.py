"""Box formats, their geometry, block decoding and parsing. It knows no model."""
