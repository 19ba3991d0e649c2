"""JSON Schema to rules: a document, its keywords as shapes, and those as lazy rules."""
