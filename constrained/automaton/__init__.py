"""Grammar times vocabulary: states and masks. Knows no model and no box."""
