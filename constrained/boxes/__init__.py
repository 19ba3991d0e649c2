"""Box formats, their geometry, and detections."""
